from distrepro.frameworks import Package

PACKAGE = Package(
    "trl",
    preload=[  # trl and transformers import each part only when it is first used
        "torch._dynamo",
        "torch.distributed.algorithms.ddp_comm_hooks",
        "trl.trainer.grpo_trainer",
        "transformers.models.llama.modeling_llama",
    ],
    extra=["trl", "requests"],
    undeclared={"<1": "transformers<5"},  # they use private parts that transformers has changed since
    repository="https://github.com/huggingface/trl",
)
