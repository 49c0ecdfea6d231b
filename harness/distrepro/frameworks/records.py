"""A record for each package."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from distrepro.frameworks import deepspeed, short_lists

# The frameworks and their dependencies would otherwise call model hubs and cloud metadata servers.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "DECOUPLE_GCLOUD": "TRUE",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "ENABLE_ORBAX_PROMETHEUS_TELEMETRY": "false",  # it would listen on every interface
}
# Ranks on gloo hold no lease, and accelerate, DeepSpeed and JAX take any GPU that they see.
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
_SMALL_MODELS = ("bert", "clip", "llama", "llava", "mixtral", "xlnet")  # that transformers' cases build


@dataclass(frozen=True)
class Package:
    name: str
    framework: str = "torch"  # whose process group it uses, where no case says so
    other_names: Sequence[str] = ()  # on the index, of the same code under other import names

    # How it starts on ranks.
    modules: Sequence[str] = ()  # its import names, where they differ from its own
    variables: Mapping[str, str] = field(default_factory=dict)
    cpu_variables: Mapping[str, str] = field(default_factory=dict)
    preload: Sequence[str] = ()  # slow imports, for the zygote to do before it forks
    start: Callable[[], None] | None = None  # called once the group is ready
    before_script: Callable[[deepspeed.WhenImported], None] | None = None  # for a script, in its place

    # What it needs.
    undeclared: Mapping[str, str] = field(default_factory=dict)  # a requirement, by the releases that need it
    build_variables: Mapping[str, str] = field(default_factory=dict)
    # By release, a comma-separated list that replaces the declared dependencies. It is for a package that
    # declares gigabytes that no case uses (libtpu, cuDNN), or leaves out what it imports.
    short_requirements: Mapping[str, str] = field(default_factory=dict)

    # What the nightly run tries.
    repository: str = ""
    nightly_index: str = ""  # in place of a repository, for a package that is too slow to build
    built_with: Sequence[str] = ()  # packages whose nightly builds must be installed with its own
    nightly_on_gpus: bool = False

    def variables_for(self, backend: str) -> dict[str, str]:
        on_cpu = {**WITHOUT_GPUS, **self.cpu_variables} if backend == "gloo" else {}
        return {**_OFFLINE, **self.variables, **on_cpu}


PACKAGES = [
    Package(
        "accelerate",
        # Without it, a plain `Accelerator()` on CPU takes each rank for a job of its own.
        cpu_variables={"ACCELERATE_USE_CPU": "true"},
        undeclared={"<0.21": "setuptools<81"},
        repository="https://github.com/huggingface/accelerate",
        nightly_on_gpus=True,
    ),
    Package(
        "datasets",
        variables={"HF_DATASETS_OFFLINE": "1"},
        repository="https://github.com/huggingface/datasets",
    ),
    Package(
        "deepspeed",
        cpu_variables={"DS_ACCELERATOR": "cpu"},
        preload=[  # what building an engine imports; some are only in later releases
            "torch._dynamo",
            "torch._inductor.compile_fx",
            "deepspeed.module_inject.auto_ep_config",
            "deepspeed.module_inject.auto_ep_layer",
            "deepspeed.runtime.quantization.config",
            "deepspeed.runtime.zero.muon.muon_optimizer",
        ],
        start=deepspeed.start,
        before_script=deepspeed.before_script,
        undeclared={"": "setuptools"},
        build_variables={"DS_BUILD_OPS": "0"},
        repository="https://github.com/deepspeedai/DeepSpeed",
        nightly_on_gpus=True,
    ),
    Package("flax", framework="jax", repository="https://github.com/google/flax"),
    Package(
        "grain",
        # Where a user has turned it on, `import grain` starts a metrics server on every interface.
        variables={"ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false"},
        undeclared={"<=0.2.3": "jax"},
        repository="https://github.com/google/grain",
    ),
    Package(
        "jax",
        framework="jax",
        nightly_index="https://us-python.pkg.dev/ml-oss-artifacts-published/jax/simple",
        built_with=["jaxlib"],
    ),
    Package(
        "lightning", modules=["lightning"], repository="https://github.com/Lightning-AI/pytorch-lightning"
    ),
    Package(
        "maxtext",
        framework="jax",
        modules=["maxtext", "MaxText"],  # the second is its first release's
        variables={"TF_CPP_MIN_LOG_LEVEL": "2"},  # TensorFlow's start-up notes would bury a rank's own output
        short_requirements=short_lists.MAXTEXT,
        repository="https://github.com/AI-Hypercomputer/maxtext",
    ),
    Package(
        "pytorch-ignite",
        modules=["ignite"],
        short_requirements=short_lists.IGNITE,
        repository="https://github.com/pytorch/ignite",
    ),
    Package(
        "pytorch-lightning",
        other_names=["lightning"],
        # One repository builds both names, and this variable chooses.
        build_variables={"PACKAGE_NAME": "pytorch"},
        repository="https://github.com/Lightning-AI/pytorch-lightning",
    ),
    Package("torch", nightly_index="https://download.pytorch.org/whl/nightly/cpu"),
    Package("torchdata", repository="https://github.com/meta-pytorch/data"),
    Package(
        "torchmetrics",
        repository="https://github.com/Lightning-AI/torchmetrics",
        nightly_on_gpus=True,
    ),
    Package(
        "torchtitan",
        preload=["torch._dynamo"],  # the first operation on a DTensor imports it
        short_requirements=short_lists.TORCHTITAN,
        repository="https://github.com/pytorch/torchtitan",
        nightly_on_gpus=True,
    ),
    Package(
        "transformers",
        preload=[  # the package imports each part only when it is first used
            "torch._dynamo",
            "torch.distributed.algorithms.ddp_comm_hooks",
            "accelerate",
            "transformers.trainer",
            *(f"transformers.models.{name}.modeling_{name}" for name in _SMALL_MODELS),
        ],
        repository="https://github.com/huggingface/transformers",
    ),
    Package(
        "trl",
        preload=[  # trl and transformers import each part only when it is first used
            "torch._dynamo",
            "torch.distributed.algorithms.ddp_comm_hooks",
            "datasets",
            "transformers.trainer",
            "transformers.models.llama.modeling_llama",
            "trl.trainer.dpo_trainer",
            "trl.trainer.grpo_trainer",
        ],
        # They use private parts that transformers has changed since.
        undeclared={"<1": "transformers<5", "<0.18": "transformers<4.52"},
        repository="https://github.com/huggingface/trl",
    ),
    Package("webdataset", repository="https://github.com/webdataset/webdataset"),
]
