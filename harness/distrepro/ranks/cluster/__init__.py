"""Where ranks run: on this machine, on its GPUs, or on the machines that torchrun has joined."""
