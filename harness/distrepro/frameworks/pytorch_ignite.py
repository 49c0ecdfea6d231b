from distrepro.frameworks import Package

# These declare torch<2. A list without torch has them run on the shared one.
_BEFORE_TORCH_2 = [f"0.4.{patch}" for patch in range(1, 11)]

PACKAGE = Package(
    "pytorch-ignite",
    modules=["ignite"],
    extra=["pytorch-ignite"],
    short_requirements=dict.fromkeys(_BEFORE_TORCH_2, "packaging"),
    repository="https://github.com/pytorch/ignite",
)
