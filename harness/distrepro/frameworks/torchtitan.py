from distrepro.frameworks import Package

_TRAINING = "tomli, torchdata, triton; sys_platform == 'linux', tyro"
_SERIES_0_2 = f"datasets, einops, pillow, tensorboard, tokenizers, {_TRAINING}"

PACKAGE = Package(
    "torchtitan",
    preload=["torch._dynamo"],  # the first operation on a DTensor imports it
    extra=["torchtitan", "torch"],
    short_requirements={
        "0.1.0": f"blobfile, datasets, pillow, tensorboard, tiktoken, {_TRAINING}",
        **dict.fromkeys(("0.2.0", "0.2.1", "0.2.2"), _SERIES_0_2),
        **dict.fromkeys(("0.3.0", "0.4.0"), "spmd_types, tyro"),
    },
    repository="https://github.com/pytorch/torchtitan",
    nightly_on_gpus=True,
)
