import pytest
from support.chat_models import save_chat_model
from support.real_templates import FAMILIES, save_family

from fleetwing import LLM

# ChatML that opens the reasoning on request, as the templates of thinking models do.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\n' }}{% if enable_thinking %}<plan>{{ '\n' }}{% endif %}"
)


@pytest.fixture(scope="package")
def smol(smol_folder):
    with LLM(smol_folder, threads=1, chat_template=TEMPLATE, thinking_tags=("<plan>", "</plan>")) as llm:
        yield llm


@pytest.fixture(scope="package")
def tiny(tiny_folder):
    """A random model does all that a constraint lets it, so it finds the gaps that a trained one avoids."""
    with LLM(tiny_folder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="package")
def bytewise(tmp_path_factory):
    """A random model that thinks and calls tools. Its tokens are single bytes, and its tags."""
    with LLM(save_chat_model(tmp_path_factory.mktemp("bytewise")), threads=1) as llm:
        yield llm


@pytest.fixture(scope="package")
def family_model(tmp_path_factory):
    """Gives a random model with a family's real template, by the family's name."""
    loaded = {}

    def load(name):
        if name not in loaded:
            loaded[name] = LLM(save_family(tmp_path_factory.mktemp("family"), FAMILIES[name]), threads=1)
        return loaded[name]

    yield load
    for llm in loaded.values():
        llm.close()
