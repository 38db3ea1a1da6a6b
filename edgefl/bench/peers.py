"""The other side of the training and serving benchmarks: transformers and PEFT, in float32."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from edgefl.bench import Figures
from edgefl.bench.measuring import THREADS, time_passes
from edgefl.bench.serving import time_and_score
from edgefl.bench.training import PASSES, read_batches
from edgefl.bench.workloads import PACKAGE
from edgefl_models.package import ModelPackage
from edgefl_models.settings import PRETRAINED_PREFIX


class _Adapted(nn.Module):
    """The job's model. It stays in evaluation mode, as edgefl applies no dropout either."""

    def __init__(self, folder: Path) -> None:
        import peft

        super().__init__()
        torch.set_num_threads(THREADS)
        self.spec = ModelPackage(folder / PACKAGE).spec
        self.source = self.spec.model.name.removeprefix(PRETRAINED_PREFIX)
        labels = self.spec.labels
        kind: Any = transformers.AutoModel if labels else transformers.AutoModelForCausalLM
        base = kind.from_pretrained(self.source, dtype=torch.float32)
        self.model: Any = peft.PeftModel.from_pretrained(
            base, folder / "adapters", is_trainable=True
        )
        if labels:
            base.pooler = None
            head = load_file(folder / "adapters" / "head.safetensors")
            self.head = nn.Linear(base.config.hidden_size, len(labels))
            self.head.load_state_dict({name: head[f"head.{name}"] for name in ("weight", "bias")})
        self.eval()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        outputs = self.model(input_ids=ids, attention_mask=mask.long(), use_cache=False)
        if not self.spec.labels:
            return outputs.logits.flatten(0, 1)
        weights = mask.unsqueeze(-1)
        return self.head((outputs.last_hidden_state * weights).sum(1) / weights.sum(1))


def train_peft(folder: Path) -> Figures:
    model, (batches, targets) = _Adapted(folder), read_batches(folder)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trained, model.spec.train.lr or 0, fused=True)

    def one_pass() -> None:
        for batch in batches:
            ids, mask, target = (torch.from_numpy(batch[key]) for key in ("ids", "mask", "target"))
            nn.functional.cross_entropy(model(ids, mask), target.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    return time_passes(one_pass, targets, PASSES)


def serve_torch(folder: Path) -> Figures:
    model = _Adapted(folder)
    model.model = model.model.merge_and_unload()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.source).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.spec.max_tokens)

    @torch.inference_mode()
    def answer(text: str) -> str:
        hidden = model.model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state
        return model.spec.labels[int(model.head(hidden.mean(1)).argmax())]

    return time_and_score(answer, folder)
