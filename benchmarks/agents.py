"""The tasks that agents finish on a small model, in the OpenAI Agents SDK and in pydantic-ai.

It needs `pip install openai-agents "pydantic-ai-slim[openai]"`.

The frameworks run on their defaults, but for the SDK's tracing, with a plain and with a typed result. A task
is finished if its tools were called with the right arguments, and the final answer holds what they returned,
which cannot be guessed. A run that calls one tool a fourth time is stopped, and is not finished.

The tasks are model-written. Try a prompt's wording on `--tasks tuning`, and keep `held-out` for the report.
`steps` has tasks that need two calls, and `no-tool` questions that need none.
"""

import argparse
import asyncio
import inspect
import json
import os
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic import BaseModel, create_model

from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table, note

MOST_CALLS = 3
SERVED_NAME = "small"  # The Agents SDK reads a slash in a model's name as a provider.
HELPFUL = "You are a helpful assistant."


class Tool(NamedTuple):
    """A function that looks its arguments up in a table."""

    name: str
    description: str
    parameters: dict[str, type]
    results: dict[str, object]  # by a word that the arguments must hold


class Task(NamedTuple):
    """A question for an agent, and how to tell that it was answered."""

    question: str
    tools: list[Tool]
    fields: dict[str, type]  # of the typed result
    expected: list[str]  # all in the final answer
    instructions: str | None = None


# fmt: off
WEATHER = Tool("get_weather", "Get the current weather in a city.", {"city": str},
               {"oslo": "17 degrees, light rain", "lima": "26 degrees, cloudy"})
STOCK = Tool("get_stock_price", "Get the latest price of a stock.", {"ticker": str}, {"acme": 183.42})
ORDER = Tool("order_status", "Look up an order.", {"order_id": str},
             {"5521": {"status": "shipped", "carrier": "Brightpost"}})
EXTENSION = Tool("find_extension", "Find an employee's phone extension.", {"name": str}, {"priya": "4471"})
UNITS = Tool("count_stock", "Count the units of a product in the warehouse.", {"product": str}, {"lamp": 238})

TUNING = [
    Task("What is the weather in Oslo?", [WEATHER], {"city": str, "temperature": int}, ["17"]),
    Task("How much is ACME stock trading at?", [STOCK], {"ticker": str, "price": float}, ["183.42"], HELPFUL),
    Task("Which carrier has my order 5521?", [ORDER], {"carrier": str}, ["Brightpost"],
         "You are a support agent for a shop."),
    Task("I need to ring Priya Nair. What's her extension?", [EXTENSION], {"name": str, "extension": str},
         ["4471"]),
    Task("Check how many desk lamps we have left.", [UNITS], {"units": int}, ["238"], "Be concise."),
    Task("Who is on call tonight?",
         [Tool("on_call", "Return the engineer who is on call.", {}, {"": "Marek Dvorak"})],
         {"engineer": str}, ["Dvorak"]),
    Task("Book a table for 4 at Luigi's and give me the confirmation code.",
         [Tool("book_table", "Reserve a restaurant table.", {"restaurant": str, "guests": int},
               {"luigi": "Reserved. Confirmation code: KX-902"})],
         {"confirmed": bool, "code": str}, ["KX-902"], HELPFUL),
    Task("Tell me the wifi password for the guest network.",
         [Tool("search_wiki", "Search the company wiki.", {"query": str},
               {"guest": ["Guest network: the password is tulip-88.", "Printers are on floor 2."]})],
         {"answer": str}, ["tulip-88"]),
]

HELD_OUT = [
    Task("Which gate does flight LH417 leave from?",
         [Tool("flight_info", "Get the departure details of a flight.", {"flight_number": str},
               {"417": {"gate": "C36", "on_time": True}})],
         {"flight": str, "gate": str}, ["C36"]),
    Task("What's the balance of account 90817?",
         [Tool("account_balance", "Return the balance of a bank account in euros.", {"account": str},
               {"90817": 742.19})],
         {"balance": float}, ["742.19"], "You help the customers of a bank."),
    Task("Where in the library can I find Middlemarch?",
         [Tool("locate_book", "Find the shelf that a book is on.", {"title": str},
               {"middlemarch": "Shelf R58, second floor"})],
         {"title": str, "shelf": str}, ["R58"]),
    Task("Please open a ticket about the broken projector, and tell me its number.",
         [Tool("create_ticket", "File a ticket with the help desk.", {"summary": str},
               {"projector": {"ticket_number": 6309}})],
         {"ticket_number": int}, ["6309"], HELPFUL),
    Task("How humid is it in the greenhouse right now?",
         [Tool("read_humidity", "Read the humidity sensor of a room.", {"room": str}, {"greenhouse": "73%"})],
         {"room": str, "percent": int}, ["73"]),
    Task("Convert 250 USD to NOK.",
         [Tool("convert_currency", "Convert an amount of money at today's rate.",
               {"amount": float, "source": str, "target": str}, {"250": 914.75})],
         {"amount": float, "currency": str}, ["914.75"], "Answer briefly."),
    Task("Who owns the billing-service repository?",
         [Tool("repository_owner", "Look up who maintains a code repository.", {"repository": str},
               {"billing": "Ingrid Solheim"})],
         {"owner": str}, ["Solheim"]),
    Task("Is my car charged enough for a trip? Give me the battery level.",
         [Tool("battery_level", "Report the charge of the user's car.", {},
               {"": "The battery is at 64 percent."})],
         {"percent": int}, ["64"], HELPFUL),
    Task("My dentist's appointment is on Thursday, but I forget the time.",
         [Tool("list_events", "List the events in the user's calendar on a day.", {"day": str},
               {"thursday": [{"title": "Lunch", "time": "12:00"}, {"title": "Dentist", "time": "9:35"}]})],
         {"event": str, "time": str}, ["9:35"], "You are a personal assistant."),
    Task("What version is running on the staging server?",
         [Tool("deployed_version", "Get the version of the app in an environment.", {"environment": str},
               {"staging": "7.14.3"})],
         {"environment": str, "version": str}, ["7.14.3"]),
]

STEPS = [
    Task("What is the temperature in Oslo and Lima?", [WEATHER], {"oslo": int, "lima": int}, ["17", "26"]),
    Task("Get the price of ACME stock and the weather in Oslo.", [STOCK, WEATHER],
         {"price": float, "temperature": int}, ["183.42", "17"]),
    Task("Find out who manages the Leeds office, then get that person's phone extension.",
         [Tool("find_manager", "Find the manager of an office.", {"office": str}, {"leeds": "Priya Nair"}),
          EXTENSION],
         {"extension": str}, ["4471"]),
    Task("Look up which product is in order 7730, then count how many of it are in the warehouse.",
         [ORDER._replace(results={"7730": {"product": "desk lamp"}}), UNITS], {"units": int}, ["238"]),
]

NO_TOOL = [
    Task("What is the capital of France?", [STOCK], {"capital": str}, ["Paris"]),
    Task("Who wrote Hamlet?", [WEATHER], {"author": str}, ["Shakespeare"]),
    Task("What is 6 times 7?", [ORDER], {"product": int}, ["42"], HELPFUL),
    Task("How do you say 'thank you' in Spanish?", [UNITS], {"translation": str}, ["gracias"]),
]
# fmt: on

TASKS = {"held-out": HELD_OUT, "tuning": TUNING, "steps": STEPS, "no-tool": NO_TOOL}

Function = Callable[..., Awaitable[object]]
Run = Callable[[Task, list[Function], type[str] | type[BaseModel], str], Awaitable[object]]


async def run_agents_sdk(task: Task, tools: list[Function], output: type, api: str) -> object:
    from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

    set_tracing_disabled(True)  # It would post to OpenAI.
    if api == "chat":
        set_default_openai_api("chat_completions")
    agent = Agent(
        "Assistant",
        instructions=task.instructions,
        model=SERVED_NAME,
        tools=[*map(function_tool, tools)],
        output_type=output,
    )
    return (await Runner.run(agent, task.question)).final_output


async def run_pydantic_ai(task: Task, tools: list[Function], output: type, api: str) -> object:
    from pydantic_ai import Agent

    model = f"{'openai-chat' if api == 'chat' else 'openai'}:{SERVED_NAME}"
    agent = Agent(model, instructions=task.instructions, tools=tools, output_type=output)
    return (await agent.run(task.question)).output


FRAMEWORKS: dict[str, Run] = {"Agents SDK": run_agents_sdk, "pydantic-ai": run_pydantic_ai}
PACKAGES = ("openai-agents", "pydantic-ai-slim")


def as_function(tool: Tool, calls: list[str], stop: Callable[[], object]) -> Function:
    """The tool as a user would write it, with a signature and a docstring. It logs its `calls`."""

    async def function(*values: object, **named: object) -> object:
        arguments = json.dumps([*values, *named.values()])
        calls.append(f"{tool.name}{arguments}")
        if sum(call.startswith(f"{tool.name}[") for call in calls) > MOST_CALLS:
            stop()
        found = (result for word, result in tool.results.items() if word in arguments.lower())
        return next(found, "Not found")

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=type) for name, type in tool.parameters.items()]
    function.__name__ = function.__qualname__ = tool.name
    function.__doc__, function.__annotations__ = tool.description, dict(tool.parameters)
    function.__signature__ = inspect.Signature(parameters)
    return function


async def attempt(run: Run, task: Task, is_typed: bool, arguments: argparse.Namespace) -> dict[str, Any]:
    calls: list[str] = []
    tools = [as_function(tool, calls, lambda: limit.reschedule(0)) for tool in task.tools]
    output = create_model("Answer", **task.fields) if is_typed else str
    try:
        async with asyncio.timeout(arguments.timeout) as limit:
            answer = await run(task, tools, output, arguments.api)
    except Exception as error:  # Each framework has its own, for a run that it gives up.
        return {"finished": False, "calls": calls, "error": repr(error)[:300]}
    text = answer.model_dump_json() if isinstance(answer, BaseModel) else str(answer)
    holds_results = all(each.lower() in text.lower() for each in task.expected)
    return {"finished": holds_results and (bool(calls) or task in NO_TOOL), "calls": calls, "answer": text}


async def count(tasks: list[Task], arguments: argparse.Namespace) -> list[int]:
    """How many each framework finishes, with a plain result and then with a typed one."""
    counts = []
    for run in FRAMEWORKS.values():
        for is_typed in (False, True):
            outcomes = await asyncio.gather(*(attempt(run, task, is_typed, arguments) for task in tasks))
            if arguments.verbose:
                note("\n".join(map(json.dumps, outcomes)))
            counts.append(sum(each["finished"] for each in outcomes))
    return counts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="1.7B")
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=["held-out", "steps", "no-tool"])
    parser.add_argument("--api", choices=("responses", "chat"), default="responses")
    add_count(parser, "--timeout", 600, "seconds for each task")
    parser.add_argument("--verbose", action="store_true", help="show each task's calls and answer")


def main(arguments: argparse.Namespace) -> None:
    # A missing framework must stop the run here, or it would count as one that finishes nothing.
    titles = [f"{name} {version(package)}:" for name, package in zip(FRAMEWORKS, PACKAGES, strict=True)]
    flags = ("--served-name", SERVED_NAME, "--threads", arguments.threads)
    with (
        servers.running(servers.fleetwing_command(arguments.model, *flags)) as port,
        asyncio.Runner() as loop,
    ):
        os.environ.update(OPENAI_BASE_URL=f"http://{servers.HOST}:{port}/v1", OPENAI_API_KEY="unused")
        table = Table("Tasks", *(each for title in titles for each in (title, "With a typed result:")))
        for name in arguments.tasks:
            table.add(f"{len(TASKS[name])} {name}", *loop.run(count(TASKS[name], arguments)))
