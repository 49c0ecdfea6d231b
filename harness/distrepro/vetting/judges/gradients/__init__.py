"""The judges of the gradient that an optimizer gets: its scale, its tokens' weights and its clipping."""
