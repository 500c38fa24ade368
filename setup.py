from pathlib import Path
from runpy import run_path

from setuptools import find_namespace_packages, setup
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
    "transformers<4.50",  # AllenNLP subclasses transformers.AdamW, which 4.50 drops.
    "fairscale>=0.4.13",  # Earlier ones call torch.jit.script on import, which torch 2.16 drops.
    "wandb<0.28.2",  # AllenNLP's callback calls wandb.util.generate_id, which 0.28.2 drops.
    "base58",
    "cached-path",
    "dill",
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
    "torch",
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
    version=run_path("allennlp_clip/version.py")["__version__"],
    description="Gradient clipping for AllenNLP: AMP-safe, resumable and easy to see into",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    packages=find_namespace_packages(
        include=["allennlp_clip", "allennlp_clip.*"], exclude=["*.__pycache__"]
    ),
    py_modules=["_allennlp_clip_hook", "_allennlp_clip_report"],
    package_data={"allennlp_clip": ["py.typed"]},
    entry_points={"console_scripts": ["clip-report = _allennlp_clip_report:main"]},
    cmdclass={"build_py": BuildWithHook},
    install_requires=[
        "charset-normalizer",
        "filelock",
        "matplotlib>=3.7",
        "psutil",
        "pyyaml",
        "tabulate",
        "xopen>=2",
        *(f'{requirement}; python_version < "3.11"' for requirement in PINNED),
        *(f'{requirement}; python_version >= "3.11"' for requirement in CURRENT),
        'jsonnet; python_version >= "3.11" and sys_platform != "win32"',
        'lmdb<1.6; python_version < "3.9"',  # lmdb 2.1.1 fails to import on Python 3.8.
        # On these Pythons, 4.6 has its own Literal, which breaks the import of spaCy 3.3.
        'typing-extensions<4.6; python_full_version < "3.10.1"',
    ],
    extras_require={
        "lightning": ["lightning>=2", "jsonargparse[signatures]"],
        "huggingface": ['accelerate; python_version >= "3.11"'],
        "deepspeed": ["deepspeed"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb"],
        "mlflow": ["mlflow-skinny", "alembic", "sqlalchemy"],
        "test": ["conllu", "hypothesis", "pytest", "pytest-xdist", "tensorboard"],
        "lint": ["mypy", "ruff"],
        "study": ["conllu", "torch-optimi"],
    },
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
