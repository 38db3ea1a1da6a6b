import numpy as np

from edgefl.reports.plots import plot_sections
from edgefl.simulation.mistakes import MAX_LABELS, MISTAKES, mistakes_of
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings
from edgefl_models.spec import ModelSpec
from edgefl_models.tasks.classify import Classify

LABELS = tuple(f"<{number}>" for number in range(40))


class Guesser:
    """Answers with the label that `guess` numbers, as surely as `sure` says."""

    def run(self, _, batch):
        guess, sure = batch["values"].T
        return [np.eye(len(LABELS))[guess.astype(int)] * sure[:, None]]


def plots(tmp_path, quotes):
    """Each label is right once, and each of the last twelve is also taken for the last but 12."""
    rows = [f"{n},5,<{n}>" for n in range(40)] + [f"27,{n - 27},<{n}>" for n in range(28, 40)]
    (file := tmp_path / "test.csv").write_text("\n".join(["guess,sure,label", "1,1,new", *rows]))
    data = DataSettings(task="classify", inputs=("guess", "sure"), target="label", labels=LABELS)
    spec = ModelSpec(data=data, model=ModelSettings(), train=TrainSettings(), input_kind="rows")
    found = mistakes_of(Classify(spec, tmp_path), Guesser(), file, quotes=quotes)
    return [each | {"name": ""} for each in found]


def test_a_matrix_of_many_labels_keeps_the_confused_ones_and_counts_every_example(tmp_path):
    confusion, _ = plots(tmp_path, quotes=True)
    labels, counts = confusion["labels"], np.array(confusion["counts"])
    assert len(labels) == MAX_LABELS and set(LABELS[27:]) < set(labels)
    assert (counts.sum(), counts.trace(), counts[:, labels.index("<27>")].sum()) == (52, 40, 13)


def test_the_surest_mistakes_come_first_and_stay_text_on_the_page(tmp_path):
    worst = (found := plots(tmp_path, quotes=True))[1]["examples"]
    assert [each["true"] for each in worst] == list(LABELS[: -MISTAKES - 1 : -1])
    assert (worst[0]["input"], worst[0]["predicted"]) == ("guess 27, sure 12", "<27>")
    page = plot_sections({"plots": found})
    assert "&lt;39&gt;" in page and "<39>" not in page


def test_without_quotes_there_are_only_counts(tmp_path):
    assert [plot["kind"] for plot in plots(tmp_path, quotes=False)] == ["confusion"]
