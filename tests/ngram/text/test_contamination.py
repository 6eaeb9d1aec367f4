"""Which questions a corpus holds."""

import json
import random
from itertools import islice

import pytest

from phasetrace import build_index
from phasetrace.data.probes.builtin_texts import standard_library_prose
from phasetrace.ngram.text import passages
from phasetrace.ngram.text.contamination import find_overlaps
from phasetrace.ngram.text.overlap import Question, words_of

from support.ngrams import trained_tokenizer

QUESTION = "Which river flows through the old Bohemian city of Prague before it joins the Elbe?"
BACKGROUND = [text for _, text in islice(standard_library_prose(), 150)]
SPACINGS = [
    lambda text: text.replace(" ", "  "),
    lambda text: text.replace(" ", "\n"),
    lambda text: text.replace(" ", "\t"),
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: text.replace(" ", " \r\n" + " " * 20),
    lambda text: "".join(word + random.Random(word).choice(["\n", "  ", "\t", "\n\n"]) for word in text.split()),
]


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "gpt2":
        return "gpt2"
    words = [word for text in BACKGROUND for word in text.split()]
    return trained_tokenizer(tmp_path_factory.mktemp("pieces") / "tokenizer.json", request.param, words, 1500)


@pytest.fixture
def overlaps(tmp_path, tokenizer):
    def find(documents, questions):
        index = build_index(iter([*documents, *BACKGROUND]), tokenizer, tmp_path / "index", shard_tokens=8000)
        return find_overlaps(index, [Question(item) if isinstance(item, str) else item for item in questions])

    return find


@pytest.mark.parametrize("rare_words_help", [True, False])
def test_a_whole_question_is_found_in_any_setting_and_spacing(overlaps, monkeypatch, rare_words_help):
    if not rare_words_help:
        monkeypatch.setattr(passages, "_MOST_PER_WORD", 1)
    settings = [
        "{}",
        "and then {} she asked",
        '"{}"',
        "Q:{}\n\n",
        "round one{}Show",
        r"Answer.\n{}\nA:",
        *(f"x {spacing('{}')}" for spacing in SPACINGS[:1]),
    ]
    changes = [setting.format for setting in settings] + SPACINGS
    questions = [
        " ".join(random.Random(seed).sample(QUESTION[:-1].split(), 9)) + "?" for seed in range(len(changes) + 1)
    ]
    found = overlaps([change(question) for change, question in zip(changes, questions, strict=False)], questions)
    assert [overlap and (overlap.share, overlap.documents[0].document) for overlap in found] == [
        *((1, number) for number in range(len(changes))),
        None,
    ]


@pytest.mark.parametrize(
    ("document", "share", "with_answer"),
    [
        (f"{QUESTION} It is the Vltava.", 1, True),
        (QUESTION.lower().replace("?", " ?"), 1, False),
        (QUESTION.upper(), 1, False),
        (QUESTION.replace("Bohemian", "Bohemian and very beautiful"), 15 / 18, False),
        (QUESTION.replace("Bohemian", "Czech") + " Vltava", 14 / 15, True),
        (QUESTION.removesuffix(" joins the Elbe?"), 12 / 15, False),
        ("Which river flows through the old Bohemian city?", None, None),
        (" ".join(reversed(QUESTION.split())), None, None),
        (
            "Which river flows through the old Bohemian"
            + " and so on" * 200
            + " city of Prague before it joins the Elbe?",
            None,
            None,
        ),
    ],
)
def test_most_of_a_question_counts_if_it_is_in_one_passage(overlaps, document, share, with_answer):
    (overlap,) = overlaps([document], [Question(QUESTION, ["Moldau", "Vltava"])])
    assert (overlap and (overlap.share, overlap.with_answer)) == (share and (pytest.approx(share), with_answer))


def test_halves_in_neighbouring_documents_are_no_copy(overlaps):
    assert overlaps([QUESTION[:41], QUESTION[41:]], [QUESTION]) == [None]


def test_boilerplate_marks_nothing_and_hides_nothing(overlaps):
    rules = (
        "Read the following question with great care and think about it step by step before you give your final answer"
    )
    topics = [f"{colour} {animal}" for colour in ("red", "grey", "blue") for animal in ("fox", "owl")]
    apart = [f"{rules}. Where does the {topic} of Norway sleep in winter?" for topic in topics]
    joined = [f"{rules} about the {topic}" for topic in topics]
    documents = [f"{rules}.", f"{rules} about the", "Where does the red owl of Norway sleep in winter?", joined[3]]
    found = overlaps(documents, apart + joined)
    assert [number for number, overlap in enumerate(found) if overlap] == [1, 9]


def test_a_short_question_must_be_there_to_the_letter_or_with_its_answer(overlaps):
    capitals = {"Peru": "Lima", "Chile": "Santiago", "Cuba": "Havana"}
    questions = [Question(f"Capital of {land}?", [city]) for land, city in capitals.items()] + [
        Question("Why?", ["So"])
    ]
    documents = [
        "the capital of Peru is Lima",
        "the capital of Chile is large",
        "Capital of\nCuba? No idea.",
        "Why? No.",
    ]
    assert list(map(bool, overlaps(documents, questions))) == [True, False, True, False]


def test_a_question_that_many_problems_share_needs_its_answer(overlaps):
    stem = "Which of the following statements is true?"
    questions = [Question(stem, [f"{metal} rusts"]) for metal in ("Iron", "Gold", "Tin", "Lead", "Zinc")]
    assert list(map(bool, overlaps([f"{stem} Tin rusts."], questions))) == [False, False, True, False, False]


def test_choices_tell_problems_with_one_stem_apart(overlaps):
    stem, metals = "Which of the following statements is true?", ("Iron", "Gold", "Tin")
    options = [
        [f"{metal} {verb} in the open air" for verb in ("rusts", "melts", "burns", "shines")] for metal in metals
    ]
    questions = [Question(stem, choices[-1:], choices=choices) for choices in options]
    listed = [stem + "".join(map("\n{}. {}".format, "ABCD", choices)) for choices in options]
    found = overlaps([f"{listed[0]}\nAnswer: D", listed[1], f"{stem} A. Taxes rise."], questions)
    assert [overlap and overlap.with_answer for overlap in found] == [True, False, None]


@pytest.mark.parametrize(
    "frame", ["Answer the following question.\nQ: {}\nA:", "Answer in as few words as you can, {}"]
)
def test_a_short_question_is_found_without_its_instruction(overlaps, frame):
    questions = [
        Question(frame.format(f"Who wrote {book}?"), ["Austen"]) for book in ("Emma", "It", "Dune", "Kim", "We")
    ]
    assert list(map(bool, overlaps(["Who wrote Emma? Jane Austen"], questions))) == [True] + [False] * 4


@pytest.mark.parametrize(
    ("question", "document"),
    [
        ("What is the capital of Guinea?", "What is the capital of Guinea-Bissau?"),
        ("What is the value of 5!?", "What is the value of 5 dollars in euros?"),
        ("Compute the value of (2 + 3) * 4.", "Compute the value of 2 + (3 * 4)."),
        ("राम की बेटी का नाम क्या है?", "रोम के बेटे का नाम क्या है?"),
        ("0 1 1 0 1 0 0 0 1 1 1 0 =", "0 1 1 0 1 0 0 0 1 1 1 1 = 1"),
    ],
)
def test_another_question_that_looks_alike_marks_nothing(overlaps, question, document):
    assert overlaps([document], [Question(question, ["seven"])]) == [None]


def test_arithmetic_and_unspaced_scripts(overlaps):
    questions = [
        "What is the value of 17 + 25 here?",
        "What is the value of 17 * 25 here?",
        "中国最长的河流叫什么名字？",
        "",
    ]
    found = overlaps(["What is the value of 17 + 25 here?", "请问中国最长的河流叫什么名字呢"], questions)
    assert list(map(bool, found)) == [True, False, True, False]


def test_a_question_that_is_everywhere_names_five_documents(overlaps):
    (overlap,) = overlaps([f"{number}. {QUESTION}" for number in range(600)], [QUESTION])
    assert overlap.share == 1 and len(overlap.documents) == 5


@pytest.mark.slow
def test_30_planted_questions_of_triviaqa_in_real_text(tmp_path, public_data):
    rows = map(json.loads, (public_data / "triviaqa" / "questions.jsonl").read_text().splitlines()[:200])
    questions = [Question(row["question"], row["answer"]["aliases"]) for row in rows]
    texts = [json.loads(line)["text"] for line in (public_data / "c4" / "c4_sample.jsonl").read_text().splitlines()]
    for name in ("wikipedia/articles.txt", "wikitext2/valid.txt", "wikitext2/test.txt"):
        texts += [line for line in (public_data / name).read_text().split("\n") if line.strip()]
    rng = random.Random(0)
    planted = dict(zip(rng.sample(range(200), 30), rng.sample(range(1000), 30), strict=True))
    for turn, (number, document) in enumerate(planted.items()):
        question, words = questions[number].text, texts[document].split(" ")
        question = SPACINGS[turn // 3 % len(SPACINGS)](question) if turn % 3 == 2 else question
        words.insert(0 if turn % 3 == 0 else len(words) // 2, question)
        texts[document] = " ".join(words)
    index = build_index(iter(texts), "gpt2", tmp_path / "index", shard_tokens=600_000)
    found = {number: overlap for number, overlap in enumerate(find_overlaps(index, questions)) if overlap}
    everything = " " + " | ".join(" ".join(words_of(text)) for text in texts) + " "
    by_brute_force = {
        n for n, question in enumerate(questions) if f" {' '.join(words_of(question.text))} " in everything
    }
    assert planted.keys() <= found.keys() <= by_brute_force
    assert all(
        document in [source.document for source in found[number].documents] for number, document in planted.items()
    )
    assert all(index.find(questions[number].text).count for number in planted)
