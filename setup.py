from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# AllenNLP 2.10.1 caps torch at 1.12, which has no wheels after Python 3.10. Up to there pip
# resolves AllenNLP itself. After it we list what AllenNLP needs, and AllenNLP is installed
# with --no-deps.
PINNED = [
    "allennlp==2.10.1",
    "numpy<2",  # spaCy 3.3 is built against NumPy 1 and crashes on import under 2.
    "sentry-sdk<3",  # wandb 0.12 uses sentry_sdk.Hub, which 3 drops.
]
CURRENT = [
    "torch<2.16",  # 2.16 drops torch.jit.script, which fairscale 0.4.6 calls on import.
    "transformers<4.50",  # AllenNLP subclasses transformers.AdamW, which 4.50 drops.
    "fairscale==0.4.6",  # AllenNLP imports modules that later releases moved.
    "wandb<0.28.2",  # AllenNLP's callback calls wandb.util.generate_id, which 0.28.2 drops.
    "base58",
    "cached-path",
    "dill",
    "filelock",
    "h5py",
    "huggingface-hub",
    "lmdb",
    "more-itertools",
    "nltk",
    "numpy",
    "protobuf",
    "pytest",  # allennlp.common.testing imports it.
    "requests",
    "sacremoses",
    "scikit-learn",
    "scipy",
    "sentencepiece",
    "spacy",
    "tensorboardX",
    "termcolor",
    "torchvision",
    "tqdm",
    "traitlets",
    "typer",
]


class BuildWithHook(build_py):
    """Puts the .pth file at the root of the wheel, from where it lands in site-packages."""

    def run(self):
        super().run()
        root = self.build_lib
        if self.editable_mode:  # An editable wheel leaves out whatever is in build_lib.
            root = self.get_finalized_command("install").install_lib
        self.copy_file("allennlp_clip.pth", str(Path(root, "allennlp_clip.pth")))


setup(
    name="allennlp_clip",
    version="0.1.0",
    description="Gradient clipping for AllenNLP: AMP-safe, resumable and easy to see into",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    packages=find_packages(include=["allennlp_clip", "allennlp_clip.*"]),
    py_modules=["_allennlp_clip_hook"],
    package_data={"allennlp_clip": ["py.typed"]},
    cmdclass={"build_py": BuildWithHook},
    install_requires=[
        "matplotlib>=3.7",
        "sortedcontainers",
        *(f'{requirement}; python_version < "3.11"' for requirement in PINNED),
        *(f'{requirement}; python_version >= "3.11"' for requirement in CURRENT),
        'jsonnet; python_version >= "3.11" and sys_platform != "win32"',
        'lmdb<1.6; python_version < "3.9"',  # lmdb 2.1.1 fails to import on Python 3.8.
    ],
    extras_require={
        "test": ["conllu", "hypothesis", "pytest", "pytest-xdist", "tensorboard"],
        "lint": ["mypy", "ruff"],
        "study": ["conllu"],
    },
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
