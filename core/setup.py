from pathlib import Path
from runpy import run_path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

# `allennlp_clip` here is a link to the package. Where git cannot make links, it is a plain file.
ROOT = "." if Path("allennlp_clip").is_dir() else ".."
PACKAGES = {"include": ["allennlp_clip", "allennlp_clip.*"], "exclude": ["*.__pycache__"]}
READING = ["charset-normalizer", "pyyaml", "tabulate", "xopen>=2"]
MLFLOW = ["mlflow-skinny", "alembic", "sqlalchemy"]
TRACKERS = [*MLFLOW, "tensorboard", "wandb"]
OPTIMIZERS = ["bitsandbytes", "prodigyopt", "schedulefree", "timm"]


class BuildWithHook(build_py):
    """Adds the top-level files. With the hook, an AllenNLP beside the core ignores no block."""

    def run(self):
        super().run()
        install = self.get_finalized_command("install")
        for name in ("allennlp_clip.pth", "_allennlp_clip_hook.py", "_allennlp_clip_report.py"):
            # An editable wheel leaves out whatever is in build_lib.
            target = Path(install.install_lib if self.editable_mode else self.build_lib, name)
            self.copy_file(f"{ROOT}/{name}", str(target))


setup(
    name="allennlp_clip_core",
    version=run_path(f"{ROOT}/allennlp_clip/version.py")["__version__"],
    description="Gradient clipping for torch, Lightning, Hugging Face and DeepSpeed",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.8",
    packages=find_namespace_packages(ROOT, **PACKAGES),
    package_dir={"allennlp_clip": f"{ROOT}/allennlp_clip"},
    package_data={"allennlp_clip": ["py.typed"]},
    entry_points={"console_scripts": ["clip-report = _allennlp_clip_report:main"]},
    cmdclass={"build_py": BuildWithHook},
    install_requires=["filelock", "matplotlib>=3.7", "numpy", "psutil", "torch>=1.12", *READING],
    extras_require={
        "lightning": ["lightning>=2", "jsonargparse[signatures]"],
        "huggingface": ["transformers>=4.49", "accelerate"],
        "deepspeed": ["deepspeed"],
        "fairscale": ["fairscale"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb"],
        "mlflow": MLFLOW,
        "xla": ["torch_xla"],
        "test": [
            "hypothesis",
            "optuna",
            "pandas",
            "peft",
            "pytest",
            "pytest-xdist",
            *TRACKERS,
            *OPTIMIZERS,
        ],
    },
)
