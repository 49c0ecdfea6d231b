from distrepro.frameworks import Package

PACKAGE = Package(
    "lightning",
    modules=["lightning"],
    extra=["lightning"],
    repository="https://github.com/Lightning-AI/pytorch-lightning",
)
