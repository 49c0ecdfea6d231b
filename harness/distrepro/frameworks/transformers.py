from distrepro.frameworks import Package

PACKAGE = Package(
    "transformers",
    preload=[  # the package imports each part only when it is first used
        "torch._dynamo",
        "torch.distributed.algorithms.ddp_comm_hooks",
        "transformers.trainer",
        *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "llama", "mixtral")),
    ],
    extra=["transformers", "accelerate", "torch"],
    seldom_imported=[r"transformers/models/(?!auto$).+"],  # hundreds of models, of which a case uses one
    repository="https://github.com/huggingface/transformers",
)
