"""CORE, against a score that is worked out here one option at a time."""

import json
import math
import random
import shutil
from itertools import permutations
from statistics import fmean

import pytest
import tokenizers
import torch
import yaml
from helpers import reference_file
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import neurobench as nb
from neurobench.cli.app import app
from neurobench.data.stories import WORDS
from neurobench.data.tokenizer import Tokenizer, char_tokenizer, train_bpe
from neurobench.evaluation import bundle as reader
from neurobench.evaluation.core_score import Question, _credit, _marks, _questions, core_score, option_scores
from neurobench.registry.names import attentions, banks

TASKS = {  # kind, solved examples, delimiter, baseline
    "pick": ("multiple_choice", 2, "\nAt the ", 33.3),
    "who": ("schema", 0, " ", 50),
    "spell": ("language_modeling", 1, "", 0),
    "word": ("language_modeling", 0, " ", 0),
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
    word = {"context": rng.choice(["went to ", " with", "at", "Th"]), "continuation": rng.choice(["t", "th", "a"])}
    return {"pick": pick, "who": who, "spell": spell, "word": word}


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


def spans_by_hand(items, kind, shots, delimiter, tokenizer, count=None, limit=None):
    """Each question's gold option, and every option's ids with the place where its scored tokens start."""
    random.Random(1337).shuffle(items := list(items))
    items = items[:count]

    def texts(item):
        if kind == "multiple_choice":
            return [item["query"] + delimiter + choice for choice in item["choices"]]
        contexts = item.get("context_options") or [item["context"].strip()]
        return [context + delimiter + item["continuation"] for context in contexts]

    def encode(text):
        return [tokenizer.boundary, *tokenizer.backend.encode(text, add_special_tokens=False).ids]

    def agreeing(columns):
        return [len(set(column)) == 1 for column in [*columns, (0, 1)]].index(False)

    for index, item in enumerate(items):
        others = random.Random(1234 + index).sample(items[:index] + items[index + 1 :], shots)
        solved = "".join(texts(other)[other.get("gold", 0)] + "\n\n" for other in others)
        rows = [encode(solved + text) for text in texts(item)]
        if kind == "multiple_choice":
            starts = [agreeing(zip(*rows, strict=False))] * len(rows)
        elif kind == "schema":
            starts = [len(row) - agreeing(zip(*map(reversed, rows), strict=False)) for row in rows]
        else:
            starts = [len(encode((solved + item["context"].strip() + delimiter).strip()))]
        cuts = [max(0, len(row) - limit) if limit else 0 for row in rows]
        yield item.get("gold", 0), [(row[cut:], at - cut) for row, at, cut in zip(rows, starts, cuts, strict=True)]


def first_lowest(losses, gold):
    """The share of the options' orders in which the first lowest loss is the gold one's."""
    return fmean(min(order, key=losses.__getitem__) == gold for order in permutations(range(len(losses))))


@torch.no_grad()
def mark_by_hand(model, gold, spans):
    losses = []
    for ids, start in spans:
        logits = model(torch.tensor([ids]))[0][0, start - 1 : -1]
        wanted = torch.tensor(ids)[start:]
        losses.append(torch.nn.functional.cross_entropy(logits, wanted).item())
    return float(torch.equal(logits.argmax(1), wanted)) if len(spans) == 1 else first_lowest(losses, gold)


@pytest.mark.parametrize("count", [None, 12])
def test_the_score_is_the_one_worked_out_by_hand(run, bundle, count):
    model, by_hand = run.model(), {}
    limit = 16 if run.config.model.positions == "learned" else None
    for label, (*rules, _) in TASKS.items():
        questions = spans_by_hand([each[label] for each in EXAMPLES], *rules, run.tokenizer, count, limit)
        by_hand[label] = fmean(mark_by_hand(model, *question) for question in questions)
    result = core_score(run, bundle, count)
    assert all(0 < accuracy < 1 for accuracy in by_hand.values())
    assert {row["task"]: row["accuracy"] for row in result["tasks"]} == pytest.approx(by_hand)
    centred = [(100 * by_hand[label] - baseline) / (100 - baseline) for label, (*_, baseline) in TASKS.items()]
    assert result["core"] == pytest.approx(fmean(centred))


@pytest.mark.parametrize("label", ["copa", "winograd", "lambada_openai", "piqa", "arc_easy"])
@pytest.mark.parametrize("limit", [None, 256])
def test_real_tasks_have_the_spans_and_marks_worked_out_by_hand(label, limit):
    (task,) = reader.read_bundle(folder := reference_file("core-bundle"), [label])
    entry, count = task.entry, 30
    lines = (folder / "eval_data" / entry.dataset_uri).read_text().splitlines()
    tokenizer = train_bpe(lines[:300], 1000)
    rules = entry.icl_task_type, entry.num_fewshot, entry.continuation_delimiter
    by_hand = list(spans_by_hand(map(json.loads, lines), *rules, tokenizer, count, limit))
    questions = list(_questions(task, count, tokenizer, limit))
    assert questions == [
        ([ids for ids, _ in spans], [len(ids) - start for ids, start in spans], gold) for gold, spans in by_hand
    ]
    shape = {"d_model": 16, "vocab_size": 1000, "context": 256, "positions": "learned" if limit else "rope"}
    model = nb.build_model(nb.Config.load("quick", {"model": shape})).eval()
    marks = _marks(model, iter(questions), tokenizer)
    assert sorted(marks) == pytest.approx(sorted(mark_by_hand(model, *question) for question in by_hand))


@pytest.mark.parametrize(
    ("label", "example", "accuracy"),
    [
        ("pick", {"query": "the", "choices": ["α", "β", "γ", "δ"], "gold": 0}, 0.25),
        ("pick", {"query": "the", "choices": ["lake", "lake"], "gold": 1}, 0.5),
        ("pick", {"query": "the", "choices": ["la", "lake"], "gold": 0}, 0.5),
        ("who", {"context_options": ["α", "β"], "continuation": "had", "gold": 0}, 0.5),
    ],
)
def test_options_that_cannot_be_told_apart_score_chance(finished, bundle, label, example, accuracy):
    (bundle / f"eval_data/kinds/{label}.jsonl").write_text((json.dumps(example) + "\n") * 3)
    assert core_score(finished, bundle, tasks=label)["tasks"][0]["accuracy"] == accuracy


@given(st.lists(st.sampled_from([1.0, 2.0, math.nan]), min_size=2, max_size=4))
def test_a_question_earns_its_mean_over_the_orders_of_its_options(losses):
    question = Question([[0, token] for token in range(len(losses))], [1] * len(losses), 0)
    assert _credit(question, losses) == pytest.approx(first_lowest(losses, 0))


@pytest.mark.parametrize("by_word", [False, True])
def test_neither_tied_logits_nor_the_unknown_token_write_a_continuation(by_word):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "[UNK]": 2}, "[UNK]"))
    tokenizer = Tokenizer(words) if by_word else char_tokenizer(["ab"])
    (unknown,) = tokenizer.backend.encode("z").ids
    model = nb.build_model(nb.Config.load("quick", {"model.vocab_size": 4, "model.tie_head": False}))
    torch.nn.init.zeros_(model.head_weight)
    questions = [Question([[tokenizer.boundary, 0, last]], [2], 0) for last in (1, unknown)]
    assert list(_marks(model, iter(questions), tokenizer)) == [1 / 16, 0]


def test_a_sample_too_small_for_its_solved_examples_is_given_enough(finished, bundle):
    (task,) = reader.read_bundle(bundle, ["pick"])
    one, three = (list(_questions(task, count, finished.tokenizer, None)) for count in (1, 3))
    assert one == three[:1]


def test_a_zip_a_spreadsheets_table_and_the_command_agree(finished, bundle):
    expected = core_score(finished, bundle, max_per_task=5)
    table = "\ufeffBaselines;\r\n\r\n eval task;RANDOM BASELINE\r\nPick;33,3\r\n;\r\nwho ;50 %\r\nspell;0\r\nword;0\r\n"
    (bundle / "eval_meta_data.csv").write_bytes(table.encode())
    archive = shutil.make_archive(bundle, "zip", bundle.parent, bundle.name)
    printed = CliRunner().invoke(app, ["core", str(finished.path), archive, "--max-per-task=5", "--json"]).stdout
    assert json.loads(printed) == expected and [row["examples"] for row in expected["tasks"]] == [5] * 4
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
