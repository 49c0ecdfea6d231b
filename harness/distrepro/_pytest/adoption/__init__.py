"""`--ranks-adopt`: another harness starts and judges its processes as ever, and each is one of our ranks."""
