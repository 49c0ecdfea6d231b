"""By release, the dependencies that take the place of those that a package declares."""

_CONFIG = "omegaconf, pydantic, jinja2, psutil, etils[epath], absl-py, pyyaml, packaging"
_TENSORFLOW = "tensorflow-cpu==2.20.0, numpy<2.6"  # it does not import with a later numpy
_MODELS = "aqtp==0.9.0, jaxtyping, pillow, sympy, tiktoken, sentencepiece"
MAXTEXT = {
    "0.1.0": "jax==0.7.0, jaxlib==0.7.0, flax==0.11.2, orbax-checkpoint==0.11.24, optax==0.2.5, "
    f"omegaconf, psutil, aqtp==0.9.0, jaxtyping, pillow, grain==0.2.12, {_TENSORFLOW}, "
    "tensorboardX, google-cloud-storage, qwix<=0.1.1",
    "0.2.0": f"jax==0.8.1, jaxlib==0.8.1, flax==0.12.1, orbax-checkpoint==0.11.33, {_TENSORFLOW}, {_CONFIG}",
    "0.2.1": f"jax==0.8.1, jaxlib==0.8.1, flax==0.12.6, orbax-checkpoint==0.11.33, {_TENSORFLOW}, {_CONFIG}",
    "0.2.2": "jax==0.9.2, jaxlib==0.9.2, flax==0.12.6, orbax-checkpoint==0.11.37, optax==0.2.8, "
    f"{_TENSORFLOW}, pathwaysutils==0.1.8, qwix==0.1.6, tokamax==0.0.12, transformers==5.8.0, "
    f"grain==0.2.16, {_CONFIG}, {_MODELS}",
    "0.2.3": "jax==0.10.0, jaxlib==0.10.0, flax==0.12.7, orbax-checkpoint==0.11.39, optax==0.2.8, "
    "pathwaysutils==0.1.8, qwix==0.1.6, tokamax==0.0.12, transformers==5.9.0, grain==0.2.16, "
    f"{_CONFIG}, {_MODELS}",
    "0.2.4": "jax==0.10.2, jaxlib==0.10.2, flax==0.12.8, orbax-checkpoint==0.12.4, optax==0.2.8, "
    f"pathwaysutils==0.1.11, drjax==0.2.0, jaxtyping, {_CONFIG}",
    "0.2.5": "jax==0.11.1, jaxlib==0.11.1, flax==0.12.9, orbax-checkpoint==0.12.4, "
    f"pathwaysutils==0.1.11, drjax==0.2.1, jaxtyping, {_CONFIG}",
    "0.2.7": "jax==0.12.0.1, jaxlib==0.12.0.1, flax==0.12.12, orbax-checkpoint==0.12.12, "
    "pathwaysutils==0.1.14, drjax==0.2.1, jaxtyping, grain==0.2.19, transformers==5.25.1, tiktoken, "
    f"sentencepiece, pillow, {_CONFIG}",
}

# These releases only import triton, and the later ones are half as large again.
_TRAINING = "tomli, torchdata, triton==3.6.0; sys_platform == 'linux', tyro"
_SERIES_0_2 = f"datasets, einops, pillow, tensorboard, tokenizers, {_TRAINING}"
TORCHTITAN = {
    "0.1.0": f"blobfile, datasets, pillow, tensorboard, tiktoken, {_TRAINING}",
    **dict.fromkeys(("0.2.0", "0.2.1", "0.2.2"), _SERIES_0_2),
    **dict.fromkeys(("0.3.0", "0.4.0"), "spmd_types, tyro"),
}

# These declare torch<2. A list without torch has them run on the shared one.
IGNITE = {f"0.4.{patch}": "packaging" for patch in range(1, 11)}
