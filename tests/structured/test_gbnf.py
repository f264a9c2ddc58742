"""GBNF means what it means in llama.cpp."""

import itertools
import random
import re

import pytest
from support.grammars import Follower, encode

from fleetwing import RequestError, SamplingParams

ALPHABET = "ab<éè"
CLASSES = {"[ab]": "ab", "[^a]": "b<éè", ".": ALPHABET, "[a-é]": "abéè", r"[\u00e9<]": "é<", "[^<-è]": "é"}
COUNTS = {
    "?": (0, 1),
    "*": (0, 9),
    "+": (1, 9),
    "{2}": (2, 2),
    "{1,2}": (1, 2),
    "{2,}": (2, 9),
    "{0}": (0, 0),
}
LONGEST = 4


def joined(left, right):
    by_length = [[text for text in right if len(text) <= length] for length in range(LONGEST + 1)]
    return {one + other for one in left for other in by_length[LONGEST - len(one)]}


def draw_expression(rng, names, depth):
    """Its GBNF, and a function from each rule's short sentences to its own. That is the direct recognizer."""
    kind = rng.choice(
        ["text", "class", "rule", "rule", "row", "row", "either", "repeat"][: 8 if depth else 4]
    )
    if kind == "text":
        text = "".join(rng.choices(ALPHABET, [4, 3, 1, 1, 1], k=rng.choice([0, 1, 1, 2, 2, 3])))
        return f'"{text}"', lambda _: {text}
    if kind == "class":
        spelled = rng.choice(list(CLASSES))
        return spelled, lambda _: set(CLASSES[spelled])
    if kind == "rule":
        name = rng.choice(names)
        return name, lambda rules: rules[name]
    (first, one), (second, other) = (draw_expression(rng, names, depth - 1) for _ in range(2))
    if kind == "row":
        return f"({first} {second})", lambda rules: joined(one(rules), other(rules))
    if kind == "either":
        return f"({first} | {second})", lambda rules: one(rules) | other(rules)
    sign, (least, most) = rng.choice(list(COUNTS.items()))

    def repeated(rules):
        powers = itertools.accumulate([one(rules)] * min(most, LONGEST), joined, initial={""})
        return set().union(*itertools.islice(powers, least, None))

    return first + sign, repeated


def draw_grammar(rng):
    names = ["root", "start", "a-1"][: rng.randint(1, 3)]
    bodies = {name: [draw_expression(rng, names, rng.randint(1, 3)) for _ in range(2)] for name in names}
    rules = {name: set() for name in names}
    while rules != (
        more := {name: set().union(*(f(rules) for _, f in body)) for name, body in bodies.items()}
    ):
        rules = more
    lines = [f"{name} ::= {' | '.join(text for text, _ in body)}" for name, body in bodies.items()]
    return "\n".join(lines), rules["root"]


def check_drawn_grammar(llm, seed):
    grammar, sentences = draw_grammar(random.Random(seed))
    try:
        follower = Follower(llm, grammar=grammar)
    except RequestError as error:
        assert not sentences and "no text fits" in str(error), grammar
        return 0
    assert follower.sentences(ALPHABET, LONGEST) == sentences, grammar  # of all 781 strings
    return len(sentences)


def test_random_grammars_accept_exactly_what_a_direct_recognizer_does(bytewise):
    assert sum(3 < check_drawn_grammar(bytewise, seed) < 700 for seed in range(100)) > 50


def test_so_do_grammars_that_are_too_large_to_plan_lexemes_for(bytewise, monkeypatch):
    monkeypatch.setattr("fleetwing.frontend.structured.lexemes._FUEL", 0)
    assert sum(3 < check_drawn_grammar(bytewise, seed) < 700 for seed in range(100, 130)) > 10


def test_an_escape_takes_only_its_own_digits(tiny):
    [result] = tiny.generate("a", SamplingParams(grammar=r'root ::= "d\u00e9cembre"'))
    assert result.outputs[0].text == "décembre"


def test_a_rule_that_could_take_what_follows_it_still_ends(tiny):
    grammar = 'root ::= "<a>" body "</a>"\nbody ::= [ -~]+'
    follower = Follower(tiny, grammar=grammar)
    assert follower.accepts("<a>some text</a>")
    assert follower.accepts("<a>1 </ 2</a></a>")
    assert not follower.accepts("<a></a>")


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r'root ::= "\x41b\U0001F99Cf\t\r\n\\\"\[\]\-"', ['Ab🦜f\t\r\n\\"[]-'], ["A"]),
        (r'root ::= "\xe9" [\x7F-\xff] "\x7f/\x00"', ["éÿ\x7f/\0"], ["é~\x7f/\0"]),
        (r"root ::= [-a] [a-] [a\-c] [\]\[^/\\] [&&~~]", ["-a-^&", "a-c\\~", "--a/&"], ["--b/&"]),
        ('root ::= [^\\n]+ "\\n" . .', ["猫\r\n\n🦜"], ["\nab"]),
        ("root ::= [ぁ-ゟ] [z-a]? []", ["の"], ["のa", "ノ"]),
        ('# one\r\nroot ::= # two\r\n ( "#" # three\r\n [#]\r\n) |\r\n "b"\r\n', ["##", "b"], ["#"]),
        ('root ::= space "a" space\nspace ::= | " " | "\\n" [ \\t]{0,2}', ["a", " a\n \t"], ["  a"]),
        ('root ::= "ab"{ 2 } "c"{1, } "d"+? ("e"){0,3000}', ["ababcc", "ababcdde"], ["abbc"]),
        ('root ::= start\nstart ::= "a"\nstart ::= A-b a-B\nA-b ::= "x"\na-B ::= "y"', ["xy"], ["a"]),
        ('root ::= "(" root ")" root | ""', ["", "(())()"], ["(()"]),
        ('root ::= "\\"" rest\nrest ::= [a-z] rest | "\\""', ['"' + "a" * 3000 + '"'], ['"a']),
        ('root ::= item\nitem ::= "[" item "]" | [a-z]+ "x" | "if" | "i" "ff"', ["[ifx]", "[iff]"], ["[i]"]),
        ("root ::= [aé-ü] | ([bé] | [aé-ü])", ["a", "b", "é", "ü"], ["c"]),
    ],
    ids=range(13),
)
def test_each_construct(tiny, grammar, good, bad):
    follower = Follower(tiny, grammar=grammar)
    assert [text for text in good + bad if follower.accepts(text)] == good


def test_tokens_are_named_by_text_or_id_and_may_be_negated(tiny):
    start, end, close, word, space, mark = (
        encode(tiny, text)[0] for text in ("<|im_start|>", "<|im_end|>", "<repo_name>", " word", " ", "!")
    )
    grammar = f'root ::= <|im_start|> !<repo_name>* <[{close}]> "!" | !<[{start}]> <[{word}]>'
    follower = Follower(tiny, grammar=grammar)
    for ids in ([start, close, mark], [start, word, start, mark, close, mark], [close, word], [word, word]):
        assert follower.accepts(ids)
    for ids in ([start, close, close, mark], [start, word], [word, space, *encode(tiny, "word")]):
        assert not follower.accepts(ids)
    assert follower.after([start, end]) is None


def test_random_sets_of_tokens_take_exactly_their_members(bytewise):
    rng = random.Random(0)
    ids, ends = range(12), {2, 5}  # Some are special and some are text.
    for _ in range(20):
        spelled, members = [], []
        for _ in range(3):
            ranges = [(low := rng.randrange(3, 9), low + rng.choice([0, 0, 3])), (0, rng.choice([0, 3]))]
            sign = rng.choice(["", "!"])
            spelled.append(f"{sign}<[{','.join(f'{a}-{b}' if a < b else str(a) for a, b in ranges)}]>")
            members.append({id for id in ids if any(a <= id <= b for a, b in ranges) != bool(sign)} - ends)
        follower = Follower(bytewise, grammar='root ::= {0} {1} "a" | {2} {0} "b"'.format(*spelled))
        for last, first, second in zip(encode(bytewise, "ab"), members[::2], members[1::-1], strict=True):
            pairs = {pair for pair in itertools.product(ids, ids) if follower.accepts([*pair, last])}
            assert pairs == set(itertools.product(first, second))


def test_a_named_token_is_not_read_as_the_text_before_it(bytewise):
    follower = Follower(bytewise, grammar='root ::= [^x]* </think> "done"')
    assert follower.accepts(encode(bytewise, "abc</think>done"))
    assert not follower.accepts(encode(bytewise, "a</think>more</think>done"))


def test_a_grammar_that_names_the_thinking_tags_describes_the_whole_reply(bytewise):
    follower = Follower(bytewise, chat={}, grammar='root ::= <think> !</think>* </think> "ok"')
    assert follower.accepts("<think>Hmm.</think>ok")
    assert not follower.accepts("ok")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (r'x ::= "\q"', "escape"),
        (r'x ::= "\u12"', "escape"),
        (r'x ::= "\ud800"', "not a character"),
        ('x ::= "a', "no closing"),
        ('x ::= ("a"', r"expected \)"),
        ("x ::= absent", "'absent' is not defined"),
        ('x = "a"', "::="),
        ("x ::= *", "nothing before"),
        ('x ::= "a"{3,2}', "in order"),
        ("x ::= <no such token>", "not one token"),
        ("x ::= <[49152]>", "not one token"),
        ("x ::= <[9-7]>", "in order"),
        ("x ::= <[7,,9]>", "expected ids"),
        ("x ::= !<[0-49151]>", "no token"),
        ('x ::= !<[1]>* "end"', "negated token"),
    ],
)
def test_a_fault_names_its_line(tiny, fault, message):
    [result] = tiny.generate("a", SamplingParams(grammar=f"root ::= x\n\n{fault}"))
    assert re.search(f"line 3.*{message}", result.error)


def test_a_fault_in_lark_names_its_line(tiny):
    [result] = tiny.generate("a", SamplingParams(grammar='start: x\n\nx: "a" absent'))
    assert re.search("line 3.*absent", result.error)


def test_a_string_in_a_recursive_grammar_is_one_lexeme():
    """Between lexemes, llguidance is many times slower."""
    from fleetwing.frontend.structured.gbnf import parse_gbnf
    from fleetwing.frontend.structured.lexemes import gbnf_to_lark

    grammar = r"""
        root ::= ("[" gap (root ("," gap root)*)? "]" | "'" [^']* "'" | "nil" | [0-9]+) gap gap
        gap ::= ([ \n] gap)?
    """
    rules = [
        line for line in gbnf_to_lark(parse_gbnf(grammar, int), 9, [0]).splitlines() if line[0].islower()
    ]
    assert len(rules) > 1
    assert not any(r"\x{10ffff}" in rule for rule in rules)
