from distrepro.frameworks import Package

PACKAGE = Package(
    "accelerate",
    # Without it, a plain `Accelerator()` on CPU takes each rank for a job of its own.
    cpu_variables={"ACCELERATE_USE_CPU": "true"},
    extra=["accelerate", "torchdata"],
    undeclared={"<0.21": "setuptools<81"},
    repository="https://github.com/huggingface/accelerate",
    nightly_on_gpus=True,
)
