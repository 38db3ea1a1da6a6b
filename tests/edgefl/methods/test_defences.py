import pytest
import torch

from edgefl.methods.split.defences import make_defence
from edgefl.methods.split.defences.catalogue import DEFENCES, objections
from edgefl.methods.split.defences.replacement import BATCHES_ON_ONE_TABLE
from edgefl.methods.split.model.joined import InProcessSplit
from edgefl.methods.split.settings import SplitSettings
from edgefl.training.packages import build_job_package
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from notes_data import notes_job


def joined_for(folder, *settings):
    job = notes_job(folder, *settings)
    package = build_job_package(folder / "kit", job, folder / "notes.csv")
    joined = InProcessSplit(package, SplitSettings.of(job).cut)
    joined.load(package.initial_weights(0))
    examples = load_examples(package, folder / "notes.csv")
    return joined, joined.device.tensors(next(examples.batches(200)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return joined_for(tmp_path_factory.mktemp("defences"))


def likeness(first, second):
    return torch.cosine_similarity(first.flatten(), second.flatten(), dim=0).item()


@pytest.mark.parametrize("name", ["laplace", "denoise", "obfuscator"])
def test_noise_has_its_stated_size_and_no_seed_repeats_it(model, name):
    guard, x = make_defence(name, 3, model[0].device), 7 * torch.randn(1000, 32)
    sent = []
    for _ in range(2):
        torch.manual_seed(0)
        sent.append(guard.send(x, None))

    assert likeness(sent[0], x) == pytest.approx(10**-0.5, abs=0.04)
    assert likeness(*sent) == pytest.approx(0.1, abs=0.04)
    assert sent[0].std() == pytest.approx(7, rel=0.05)


def test_laplace_noise_covers_the_gradient_too(model):
    dy = 1e-6 * torch.randn(1000, 32)
    noised = make_defence("laplace", 1, model[0].device).gradient(dy)
    assert likeness(noised * 1e6, dy * 1e6) == pytest.approx(2**-0.5, abs=0.03)


def test_denoising_undoes_as_much_noise_as_the_body_passes_on(model):
    guard, x = make_defence("denoise", 5, model[0].device), torch.randn(500, 32)
    sent, unrelated = guard.send(x, None), torch.randn(500, 32)
    assert likeness(sent, x) < 0.3 and likeness(guard.receive(sent), x) > 0.95
    assert likeness(guard.receive(unrelated), unrelated) > 0.99


def test_sparsification_keeps_each_tokens_largest_values(model):
    guard, x = make_defence("sparsify", 0.5, model[0].device), torch.tensor([[1.0, -4, 3, 2]])
    assert guard.send(x, None).tolist() == guard.gradient(x).tolist() == [[0, -4, 3, 0]]


@pytest.mark.parametrize("name", ["santext", "custext", "rantext"])
@pytest.mark.parametrize("share", [0.2, 0.7])
def test_a_swap_changes_its_share_of_words_and_no_special_token(model, name, share):
    joined, batch = model
    guard, ids = make_defence(name, share, joined.device), batch["ids"]
    swapped, special = guard.tokens(ids), guard.lexicon.special

    assert torch.equal(swapped[special[ids]], ids[special[ids]]) and special[ids].any()
    assert not special[swapped[~special[ids]]].any()
    assert (swapped != ids)[~special[ids]].float().mean() == pytest.approx(share, abs=0.1)


def test_a_swap_follows_embeddings_that_training_moves(tmp_path):
    joined, batch = joined_for(tmp_path)
    guard, table = make_defence("custext", 0.5, joined.device), joined.device.backbone.embedding
    guard.tokens(batch["ids"][:1])
    table.data.neg_()
    for _ in range(BATCHES_ON_ONE_TABLE):
        guard.tokens(batch["ids"][:1])
    assert torch.equal(guard.lexicon.table, table)


@pytest.mark.parametrize("name", [name for name, entry in DEFENCES.items() if entry.learns])
def test_a_learned_defence_charges_the_head_once_for_each_pass(model, name):
    joined, batch = model
    device = joined.device
    device.guard = make_defence(name, None, device)
    for _ in range(2):
        device.sent(batch)
    (slope,) = torch.autograd.grad(device.guard.penalty(), device.backbone.embedding)

    assert slope.abs().max() > 0 and slope.isfinite().all()
    assert device.guard.penalty() == 0


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("santext", ["data.inputs=['x','y','z']"], "the inputs are numbers"),
        ("denoise", ["split.shape=head-tail"], "what the gateway returns"),
    ],
)
def test_a_defence_that_cannot_work_is_refused(tmp_path, name, settings, cause):
    with pytest.raises(EdgeflError, match=f"{cause}.*Choose from: none, laplace"):
        make_defence(name, None, joined_for(tmp_path, *settings)[0].device)


def test_every_strength_that_the_audit_tries_is_one_that_a_job_may_name():
    assert not [o for n, e in DEFENCES.items() for s in e.strengths for o in objections(n, s)]
    for name, strength in (("none", 1), ("fog", None), ("sparsify", 1), ("laplace", 0)):
        assert len([*objections(name, strength)]) == 1
