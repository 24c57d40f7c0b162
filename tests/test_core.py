"""CORE, against a score that is worked out here one option at a time."""

import json
import random
import shutil
from statistics import fmean

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import neurobench as nb
from neurobench.cli.core import app
from neurobench.data.stories import WORDS
from neurobench.evaluation import bundle as reader
from neurobench.evaluation.core import Question, core_score, option_scores
from neurobench.registry.names import attentions, banks

TASKS = {  # kind, solved examples, delimiter, baseline
    "pick": ("multiple_choice", 2, "\nAt the ", 33.3),
    "who": ("schema", 0, " ", 50),
    "spell": ("language_modeling", 1, "", 0),
}


def examples(rng):
    pick = {
        "query": f"{rng.choice(WORDS['hero'])} ran.",
        "choices": rng.sample(WORDS["place"], 3),
        "gold": rng.randrange(3),
    }
    who = {"context_options": rng.sample(WORDS["hero"], 2), "continuation": "had a", "gold": rng.randrange(2)}
    spell = {
        "context": f"{rng.choice(['Th', 'to t', 'with th', 'at '])}",
        "continuation": rng.choice(["e", "e ", "he"]),
    }
    return {"pick": pick, "who": who, "spell": spell}


EXAMPLES = [examples(random.Random(seed)) for seed in range(24)]


@pytest.fixture
def bundle(tmp_path):
    (folder := tmp_path / "eval_bundle" / "eval_data" / "kinds").mkdir(parents=True)
    entries, baselines = [], "Eval Task,Category,Random baseline\nunused,none,\n"
    for label, (kind, shots, delimiter, baseline) in TASKS.items():
        (folder / f"{label}.jsonl").write_text("".join(json.dumps(each[label]) + "\n" for each in EXAMPLES))
        entry = {"label": label, "icl_task_type": kind, "dataset_uri": f"kinds/{label}.jsonl", "num_fewshot": [shots]}
        entries.append(
            entry | ({} if delimiter == " " else {"continuation_delimiter": delimiter, "has_categories": True})
        )
        baselines += f'{label},"made, up",{baseline}\n'
    (folder.parents[1] / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": entries}))
    (folder.parents[1] / "eval_meta_data.csv").write_text(baselines)
    return folder.parents[1]


@pytest.fixture(scope="module", params=["rope", "learned"])
def run(tiny, tmp_path_factory, request):
    overrides = {"train.steps": 60, "train.lr": 0.03, "train.eval_every": 60, "train.save_every": 60}
    cfg = tiny.override(overrides | {"model.positions": request.param})
    return nb.train(cfg, tmp_path_factory.mktemp("core") / "run", progress=False)


def accuracy_by_hand(run, label):
    """With one token to a character, a continuation's tokens are simply the last few."""
    (kind, shots, delimiter, _), model, right = TASKS[label], run.model(), []
    random.Random(1337).shuffle(items := [each[label] for each in EXAMPLES])

    def options(item):
        if kind == "multiple_choice":
            return [(item["query"] + delimiter, choice) for choice in item["choices"]]
        contexts = item.get("context_options") or [item["context"].strip()]
        return [(context + delimiter, item["continuation"]) for context in contexts]

    for index, item in enumerate(items):
        others = random.Random(1234 + index).sample(items[:index] + items[index + 1 :], shots)
        solved, losses = "".join("".join(options(other)[other.get("gold", 0)]) + "\n\n" for other in others), []
        longest = max(len(solved + "".join(option)) for option in options(item))
        dropped = max(0, longest - 16) if run.config.model.positions == "learned" else 0
        for context, continuation in options(item):
            ids = torch.tensor(
                [run.tokenizer.boundary, *run.tokenizer.encode((solved + context + continuation)[dropped:])]
            )
            logits, wanted = model(ids[None, :-1])[0][0, -len(continuation) :], ids[-len(continuation) :]
            losses.append(torch.nn.functional.cross_entropy(logits, wanted).item())
        chosen = losses.index(min(losses)) == item.get("gold")
        right.append(torch.equal(logits.argmax(1), wanted) if kind == "language_modeling" else chosen)
    return fmean(right)


def test_the_score_is_the_one_worked_out_by_hand(run, bundle):
    by_hand, result = {label: accuracy_by_hand(run, label) for label in TASKS}, core_score(run, bundle)
    assert all(0 < accuracy < 1 for accuracy in by_hand.values())
    assert {row["task"]: row["accuracy"] for row in result["tasks"]} == pytest.approx(by_hand)
    centred = [(100 * by_hand[label] - baseline) / (100 - baseline) for label, (*_, baseline) in TASKS.items()]
    assert result["core"] == pytest.approx(fmean(centred))


def test_a_zip_a_spreadsheets_table_and_the_command_agree(finished, bundle):
    expected = core_score(finished, bundle, max_per_task=5)
    table = "\ufeffBaselines;\r\n\r\n eval task;RANDOM BASELINE\r\nPick;33,3\r\n;\r\nwho ;50 %\r\nspell;0\r\n"
    (bundle / "eval_meta_data.csv").write_bytes(table.encode())
    archive = shutil.make_archive(bundle, "zip", bundle.parent, bundle.name)
    printed = CliRunner().invoke(app, [str(finished.path), archive, "--max-per-task=5", "--json"]).stdout
    assert json.loads(printed) == expected and [row["examples"] for row in expected["tasks"]] == [5, 5, 5]
    assert core_score(finished, archive, 5, tasks="who")["core"] == expected["tasks"][1]["centred"]


IDS = st.lists(st.integers(1, 2), max_size=6)
OPTIONS = st.lists(st.tuples(IDS, IDS.filter(len)), min_size=1, max_size=3)
MEMBERS = [{"model.bank": name} for name in sorted(banks.built_in)] + [{"model.attention": name} for name in attentions]


@given(st.lists(OPTIONS, min_size=1, max_size=3), st.sampled_from(MEMBERS))
def test_sharing_a_prompt_and_a_batch_changes_no_loss(drawn, member):
    cfg = nb.Config.load("quick", {"model.d_model": 16, "model.vocab_size": 3, "model.context": 4} | member)
    model = nb.build_model(cfg).eval()
    questions = [
        Question([[0, *start, *end] for start, end in each], [len(end) for _, end in each], 0) for each in drawn
    ]
    alone = [
        model(torch.tensor([[0, *start, *end[:-1]]]), torch.tensor([[-100] * len(start) + end]))[1].item()
        for each in drawn
        for start, end in each
    ]
    assert [loss for loss, _ in option_scores(model, questions, 0)] == pytest.approx(alone, abs=1e-4)


def replace(path, old, new):
    assert old in (text := path.read_text())
    path.write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("uri", ["../../outside.jsonl", "kinds/../../../outside.jsonl", r"..\..\outside.jsonl", "{}"])
def test_no_path_leaves_the_bundle(bundle, uri, zipped):
    outside = shutil.copy(bundle / "eval_data/kinds/who.jsonl", bundle.parent / "outside.jsonl")
    replace(bundle / "core.yaml", "kinds/who.jsonl", uri.format(outside))
    with pytest.raises(nb.NeurobenchError, match="leads out of the bundle"):
        reader.read_bundle(shutil.make_archive(bundle, "zip", bundle) if zipped else bundle)


@pytest.mark.parametrize("name", ["eval_data/kinds", "eval_meta_data.csv", "core.yaml"])
def test_no_link_leaves_the_bundle(bundle, name):
    (bundle / name).symlink_to((bundle / name).rename(bundle.parent / "outside"))
    with pytest.raises(nb.NeurobenchError, match="leads out of the bundle"):
        reader.read_bundle(bundle)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("eval_data/kinds/pick.jsonl", "\n", "\n\n{\n", "pick.jsonl, line 3: not one JSON object"),
        ("eval_data/kinds/pick.jsonl", "\n", "\n[]\n", "line 2: `query` must be a text"),
        ("eval_data/kinds/who.jsonl", '"gold": ', '"gold": 2', "who.jsonl, line 1: `gold` must be"),
        ("eval_data/kinds/who.jsonl", "context_options", "options", "line 1: `context_options` must be a list"),
        ("eval_data/kinds/who.jsonl", "had a", "", "line 1: a continuation is empty"),
        ("core.yaml", "schema", "question_answering", "core.yaml, task 2: task.icl_task_type"),
        ("core.yaml", "  label: who\n", "", "task 2: task.label: field required"),
        ("core.yaml", "label: who", "label: pick", "two tasks are labelled 'pick'"),
        ("core.yaml", "- 2", "- 24", "has 24 examples, and needs 25"),
        ("core.yaml", "who.jsonl", "absent.jsonl", "has no file 'eval_data/kinds/absent.jsonl'"),
        ("core.yaml", "icl_tasks:", "icl_tasks: [", "core.yaml: .*line 2"),
        ("core.yaml", "icl_tasks", "tasks", "`icl_tasks` must be a list"),
        ("eval_meta_data.csv", "50", "100", "csv, line 4: the baseline must be a percentage below 100"),
        ("eval_meta_data.csv", "who", "whom", "0 baselines for the task 'who'"),
        ("eval_meta_data.csv", "Random", "Chance", "no column is named 'Random baseline'"),
    ],
)
def test_a_fault_in_a_bundle_is_placed(finished, bundle, name, old, new, message):
    replace(bundle / name, old, new)
    with pytest.raises(nb.NeurobenchError, match=message):
        core_score(finished, bundle)


def test_what_is_no_bundle_or_too_large_is_refused(bundle, monkeypatch):
    for path, message in [("absent", "No such file"), ("core.yaml", "not a zip"), ("eval_data", "not a CORE bundle")]:
        with pytest.raises(nb.NeurobenchError, match=message):
            reader.read_bundle(bundle / path)
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 1000)
    with pytest.raises(nb.NeurobenchError, match="pick.jsonl: .* over the limit"):
        reader.read_bundle(shutil.make_archive(bundle, "zip", bundle))
