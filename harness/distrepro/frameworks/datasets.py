from distrepro.frameworks import Package

PACKAGE = Package(
    "datasets",
    variables={"HF_DATASETS_OFFLINE": "1"},
    extra=["datasets", "torch"],
    repository="https://github.com/huggingface/datasets",
)
