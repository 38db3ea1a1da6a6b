"""Run by the released code: prints, for each job key, the `--set` lists that it accepted.

Its imports are the released commit's names, so they never follow a rename.
"""

# isort: skip_file

import json
from itertools import islice

from msgspec import NODEFAULT, inspect

from edgefl.job import Job
from edgefl.job_file import load_job
from edgefl.methods import check_choices
from edgefl_models.errors import EdgeflError

# Values that the manual names and the key's type does not list.
NAMED = {
    "method": "federated one-shot pooled-experts split local central",
    "data.task": "classify regress masked-lm causal-lm seq2seq span-qa",
    "model.name": "transformer moe hf:folder convolution.py:build",
    "exchange.codec": "auto kmeans rows grid coarse trustformer none",
    "simulate.partition": "iid dirichlet:0.3 column:name",
    "split.defence": "none laplace sparsify santext custext rantext denoise adversarial mid "
    "obfuscator",
}
SAMPLES = {
    inspect.IntType: [2],
    inspect.FloatType: [0.5, 2.0],
    inspect.BoolType: [False, True],
    inspect.StrType: ["name"],
    inspect.VarTupleType: [["a", "b"], [1, 10]],
}
# Some keys are accepted only beside others.
CONTEXTS = [
    ["method=one-shot"],
    ["method=pooled-experts", "model.name=moe"],
    ["method=split"],
    ["method=split", "split.defence=sparsify"],
    ["privacy.secure_sum=true"],
    ["privacy.epsilon=1", "privacy.unit=device"],
    ["simulate.faults.cut_every_s=1"],
]


def keys_and_values(table, prefix=""):
    for field in table.fields:
        key, kind = prefix + field.name, field.type
        if isinstance(kind, inspect.StructType):
            yield from keys_and_values(kind, f"{key}.")
        elif key in NAMED:
            yield key, NAMED[key].split()
        else:
            kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
            default = [] if field.default in (None, (), NODEFAULT) else [field.default]
            yield key, [*default, *(getattr(kind, "values", None) or SAMPLES[type(kind)])]


def is_accepted(settings):
    try:
        check_choices(load_job(None, settings), simulated=True)
    except EdgeflError:
        return False
    return True


accepted = {}
for key, values in keys_and_values(inspect.type_info(Job)):
    accepted[key] = []
    for setting in dict.fromkeys(f"{key}={json.dumps(value)}" for value in values):
        tries = ([*context, setting] for context in [[], *CONTEXTS])
        accepted[key] += islice(filter(is_accepted, tries), 1)
print(json.dumps(accepted))
