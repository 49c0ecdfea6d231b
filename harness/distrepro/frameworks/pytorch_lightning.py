from distrepro.frameworks import Package

PACKAGE = Package(
    "pytorch-lightning",
    other_names=["lightning"],
    extra=["pytorch-lightning"],
    # One repository builds both names, and this variable chooses.
    build_variables={"PACKAGE_NAME": "pytorch"},
    repository="https://github.com/Lightning-AI/pytorch-lightning",
)
