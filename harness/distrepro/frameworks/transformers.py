from distrepro.frameworks import Package

PACKAGE = Package(
    "transformers",
    extra=["transformers", "accelerate", "torch"],
    repository="https://github.com/huggingface/transformers",
)
