"""Print accuracy, time and memory, each beside its peers in the same run."""

import argparse
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import datasets

# Imported on use, so that a section needs its own peers alone.
SECTIONS = {
    "fit": "speed.whole_fit",
    "predict": "prediction.speed",
    "sparse": "scale.sparse_fit",
    "compiling": "speed.compiling",
    "step": "speed.gradient_step",
    "newton": "speed.newton_step",
    "clip": "loops.clipping",
    "dp-sgd": "loops.step_time",
    "dp-sgd-accuracy": "loops.accuracy",
    "kernels": "kernels.run",
    "device": "device.run",
    "memory": "memory.run",
    "accuracy": "accuracy.run",
    "epsilon": "accuracy.against_epsilon",
    "people": "people.accuracy",
    "people-plot": "people.plot",
    "people-time": "people.time",
    "several-labels": "people.several_labels",
    "files": "files.run",
    "features": "features.run",
    "images": "features.images",
    "embed": "embedding.speed",
    "embed-accuracy": "embedding.accuracy",
    "embed-images": "embedding.images",
    "tables": "tables.accuracy",
    "tables-time": "tables.speed",
    "regression": "regression.accuracy",
    "regression-time": "regression.speed",
    "months": "months.vectors",
    "months-tables": "months.tables",
    "million": "scale.million_rows",
    "forget": "removal.speed",
    "forget-squared": "removal.squared_speed",
    "store": "removal.stores",
    "store-tables": "removal.tables",
    "forget-accuracy": "removal.accuracy",
    "membership": "membership.run",
    "resnet": "resnet.run",
    "encode": "encoder.speed",
    "encode-memory": "encoder.memory",
    "denoise-sentence": "denoising.sentence",
    "denoise-causal": "denoising.causal",
    "audit-sentence": "encoder.audit_sentence",
    "audit-causal": "encoder.audit_causal",
    "codebook": "codebook.accuracy",
    "codebook-time": "codebook.speed",
    "oracle": "oracle.verdicts",
    "oracle-time": "oracle.check_time",
    "oracle-literature": "searches.literature",
    "oracle-optax": "searches.optax_step",
    "oracle-rates": "searches.error_rates",
    "published": "published.table.known",
    "published-sound": "published.table.sound",
    "audit-gaussian": "oracle.audit_gaussian",
    "oracle-fits": "oracle.audit_fits",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
parser.add_argument("--banking77", type=Path, default=Path("../shared/data/banking77"))
parser.add_argument("--hwu64", type=Path, default=Path("../shared/data/hwu64"))
parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--seeds", type=int, default=5, help="accuracy is the mean over seeds from 0")
parser.add_argument("--plots", type=Path, default=Path("docs"), help="the folder for plots")
parser.add_argument("--device", default="cpu", help="for the section `device`, such as cuda")
args = parser.parse_args()

data = []
if set(args.only) - {
    "device",
    "published",
    "published-sound",
    *(s for s in SECTIONS if "oracle" in s),
}:
    if not args.banking77.is_dir():
        parser.error(f"no folder {args.banking77}; docs/benchmarks.md says what it must hold")
    data.append(datasets.embeddings("banking77", args.banking77))
    if args.fashion_mnist.is_dir():
        data.append(datasets.fashion_mnist(args.fashion_mnist))
    else:
        print(f"Fashion-MNIST is not run: no folder {args.fashion_mnist}")

packages = ("numpy", "numba", "torch", "jax", "opacus", "optax", "diffprivlib", "scikit-learn")
print(", ".join(f"{name} {d.version}" for name in packages for d in distributions(name=name)))
setup = datasets.Setup(
    data, args.seeds, args.plots, args.banking77, args.hwu64, args.device, args.fashion_mnist
)
for section in args.only:
    module, function = SECTIONS[section].rsplit(".", 1)
    getattr(import_module(f"benchmarks.{module}"), function)(setup)
