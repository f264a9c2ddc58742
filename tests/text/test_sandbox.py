import pytest

from fleetwing import ConfigError, RequestError
from fleetwing.frontend.text import sandbox
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.sources.huggingface import HuggingFaceSource


def render(folder, source):
    return ChatTemplate(HuggingFaceSource(folder), source).render([{"role": "user", "content": "Hi"}])


def repeated(statement):
    return "{% set s = namespace(v='xx') %}{% for _ in range(20) %}" + statement + "{% endfor %}"


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__name__ }}", "{{ messages.append(1) }}", "{% include 'config.json' %}"],
)
def test_a_template_sees_only_its_data_and_cannot_change_it(tmp_path, source):
    with pytest.raises(RequestError, match=r"unsafe|no loader"):
        render(tmp_path, source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ('x' * 5000) | length }}",
        "{{ (5000 * [0]) | length }}",
        "{{ 9 ** 5000 > 0 }}",
        "{{ 'x' | center(10 ** 6) | length }}",
        "{{ 'x'.ljust(10 ** 6) | length }}",
        "{{ ('%100000d' % 1) | length }}",
        "{{ '{:>100000}'.format(1) | length }}",
        "{% for _ in range(2000) %}x{% endfor %}",
        "{% set unused %}{% for _ in range(2000) %}x{% endfor %}{% endset %}",
        repeated("{% set s.v = s.v + s.v %}"),
        repeated("{% set s.v = s.v ~ s.v %}"),
        repeated("{% set s.v = [s.v, s.v] | join %}"),
        repeated("{% set s.v = s.v.replace('x', 'xx') %}"),
    ],
)
def test_values_cannot_grow_without_limit(tmp_path, monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_VALUE_SIZE", 1000)
    with pytest.raises(RequestError, match="limit"):
        render(tmp_path, source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    ],
)
def test_a_template_cannot_run_for_ever(tmp_path, monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    with pytest.raises(RequestError, match="ran for longer"):
        render(tmp_path, source)


def test_a_huge_template_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="the limit is"):
        render(tmp_path, "{{ 1 }}" * sandbox.MAX_TEMPLATE_CHARS)
