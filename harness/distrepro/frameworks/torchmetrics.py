from distrepro.frameworks import Package

PACKAGE = Package(
    "torchmetrics",
    extra=["torchmetrics"],
    repository="https://github.com/Lightning-AI/torchmetrics",
    nightly_on_gpus=True,
)
