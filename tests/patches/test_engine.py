import functools
import importlib
import inspect
import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import wrapt

import unstall
from unstall.engine import Library, Patch, Settings, Target, engine
from unstall.engine.fingerprint import fingerprint
from unstall.engine.fit import exists
from unstall.engine.patch import LAYER_TITLES
from unstall.engine.patch_set import PatchSet
from unstall.engine.review import unreviewed_bodies
from unstall.fixes import PATCHES

SOURCE = """
__version__ = "1.21.0rc0+b850d14"

def greet():
    return "hello"

class Door:
    @property
    def state(self):
        return "shut"
"""


def shout(original, *args):
    return original(*args).upper()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a small library to patch, and returns a function that imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "some_library.py").write_text(SOURCE)
    yield lambda: importlib.import_module("some_library")
    sys.modules.pop("some_library", None)


LOUD = Patch(
    "loud",
    "why",
    Library(("some_library",), ">=1.21,<1.22"),
    (Target("some_library:greet", shout), Target("some_library:Door.state", shout)),
    "upstream",
    "never",
)


def applied(*patches, only=None):
    patch_set = PatchSet()
    patch_set.apply(patches, Settings.choose(patches, (), only, 1))
    return patch_set


def test_apply_twice_then_revert(library):
    module = library()
    stock = module.greet, module.Door.state
    patch_set = applied(LOUD)
    once = module.greet
    patch_set.apply((LOUD,), Settings())
    assert module.greet is once
    assert (module.greet(), module.Door().state) == ("HELLO", "SHUT")
    patch_set.revert()
    assert (module.greet, module.Door.state) == stock


def test_a_library_is_patched_when_it_is_imported(library):
    patch_set = applied(LOUD)
    assert (patch_set.status(LOUD).state, "some_library" in sys.modules) == ("waiting", False)
    assert library().greet() == "HELLO"
    assert patch_set.status(LOUD).state == "applied"


def test_revert_cancels_a_waiting_patch(library):
    applied(LOUD).revert()
    assert library().greet() == "hello"


STRANGERS = {
    "wraps": lambda ours: functools.wraps(ours)(lambda: ours() + "!"),
    "wrapt": lambda ours: wrapt.FunctionWrapper(ours, lambda wrapped, *_: wrapped() + "!"),
    "bare": lambda ours: lambda: ours() + "!",
}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_revert_keeps_a_strangers_wrapper(library, stranger):
    module, patch_set = library(), applied(LOUD)
    theirs = module.greet = STRANGERS[stranger](module.greet)
    for _ in range(2):
        assert module.greet() == "HELLO!"
        patch_set.revert()
        assert module.greet is theirs
        assert module.greet() == "hello!"
        patch_set.apply((LOUD,), Settings())


def signing(name, *waits_for):
    """A patch that adds its name to the greeting, once the modules in `waits_for` are imported."""
    targets = [Target("some_library:greet", lambda original: f"{original()} {name}")]
    return replace(LOUD, name=name, targets=(*targets, *(Target(f"{module}:ready") for module in waits_for)))


@pytest.mark.parametrize("order", list(itertools.permutations(["apply", "plug_a", "plug_b", "plug_c"])), ids="-".join)
def test_wrappers_keep_the_order_of_the_list_whichever_is_bound_first(library, tmp_path, monkeypatch, order):
    for name in "abc":
        (tmp_path / f"plug_{name}.py").write_text("def ready(): pass")
        monkeypatch.delitem(sys.modules, f"plug_{name}", raising=False)
    module = library()
    stock = module.greet
    for step in order:
        if step == "apply":
            patch_set = applied(*(signing(name, f"plug_{name}") for name in "abc"))
        else:
            importlib.import_module(step)
    greeting = module.greet()
    patch_set.revert()
    assert (greeting, module.greet) == ("hello a b c", stock)


def test_an_outermost_set_stays_outside_and_either_set_can_go_first(library):
    module = library()
    stock, outer = module.greet, PatchSet(outermost=True)
    outer.apply((signing("outer"),), Settings())
    alias = module.greet
    inner = applied(signing("a"), signing("b"))
    assert module.greet() == alias() == "hello a b outer"
    outer.revert()
    assert module.greet() == "hello a b"
    inner.revert()
    assert module.greet is stock


def test_every_wrapper_sees_stocks_name_and_signature(library):
    def describe(original):
        return f"{original()} {original.__module__}.{original.__name__}{inspect.signature(original)}"

    module = library()
    applied(signing("a"), replace(LOUD, targets=(Target("some_library:greet", describe),)))
    assert module.greet() == "hello a some_library.greet()"


def test_an_alias_in_another_slot_gets_a_chain_of_its_own(library):
    module = library()
    applied(signing("a"))
    module.welcome = module.greet
    applied(replace(LOUD, targets=(Target("some_library:welcome", shout),)))
    assert (module.greet(), module.welcome()) == ("hello a", "HELLO A")


def test_a_review_finds_each_unknown_body_once_under_our_wrappers(library):
    module = library()
    known = fingerprint(module.greet)
    targets = (
        Target("some_library:greet", shout, frozenset([known])),
        Target("some_library:Door.state", None, frozenset()),
    )
    applied(LOUD)
    (body,) = unreviewed_bodies([replace(LOUD, targets=targets)] * 2)
    assert (body.path, body.release) == ("some_library:Door.state", "some_library 1.21.0rc0+b850d14")
    assert '"shut"' in body.source


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"targets": (*LOUD.targets, Target("some_library:gone", shout))}, "some_library:gone is missing"),
        (
            {"targets": (*LOUD.targets, Target("some_library:greet", None, frozenset(["0" * 12])))},
            "differs from the code",
        ),
        ({"library": Library(("some_library",), ">=2")}, "1.21.0rc0+b850d14 is outside >=2"),
    ],
)
def test_a_patch_that_does_not_fit_is_skipped_whole(library, change, reason):
    module, misfit = library(), replace(LOUD, **change)
    dependent = replace(LOUD, name="dependent", requires=(misfit,))
    statuses = applied(misfit, dependent).statuses()
    assert [(status.state, reason in status.reason) for status in statuses] == [("skipped", True)] * 2
    assert module.greet() == "hello"
    with pytest.raises(unstall.UnstallError, match="patch loud cannot be applied"):
        applied(misfit, only=["loud"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"library": Library(("not_installed",), ">=1")}, "not_installed is not installed"),
        ({"needed_in": "<1.21"}, "it is for some_library <1.21, and this is 1.21.0rc0+b850d14"),
    ],
)
def test_a_patch_that_is_not_needed_says_why(library, change, reason):
    module = library()
    assert applied(replace(LOUD, **change)).statuses() == [unstall.PatchStatus("loud", "not_needed", reason)]
    assert module.greet() == "hello"


def test_a_body_that_another_tool_has_wrapped_is_left_alone(library):
    module = library()
    careful = replace(LOUD, targets=(Target("some_library:greet", shout, frozenset([fingerprint(module.greet)])),))
    module.greet = functools.wraps(module.greet)(lambda: "theirs")
    assert (applied(careful).status(careful).state, module.greet()) == ("skipped", "theirs")


def test_a_fingerprint_sees_code_but_not_prose(tmp_path):
    def of(name, source):
        (tmp_path / name).write_text(source)
        exec(compile(source, tmp_path / name, "exec"), names := {})
        return fingerprint(names["f"])

    plain = of("a.py", "def f(x):\n    return x + 1\n")
    assert plain == of("b.py", 'if 1:\n  def f( x ):\n    """Doc."""\n# note\n    return (x+1)\n')
    assert plain != of("c.py", "def f(x):\n    return x + 2\n")


def states(**arguments):
    unstall.apply(**arguments)
    engine.import_targets()
    return {status.name: status.state for status in unstall.status()}


def test_every_patch_has_a_layer():
    assert {patch.layer for patch in PATCHES} == set(LAYER_TITLES)


def test_every_patch_fits_the_pinned_stack():
    assert set(states().values()) == {"applied", "not_needed"}
    unstall.revert()
    assert {status.state for status in unstall.status()} == {"off"}


def test_the_environment_beats_the_arguments(monkeypatch):
    monkeypatch.setenv("UNSTALL_SKIP", " step_vote, run_ahead,")
    found = states(only=["run_ahead", "time_limit", "log_upload"])
    assert [name for name, state in found.items() if state == "applied"] == ["log_upload"]
    monkeypatch.setenv("UNSTALL", "OFF")
    assert set(states(only=["step_timing"]).values()) == {"off"}


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ({"UNSTALL_SKIP": "run_ahed"}, {}, "UNSTALL_SKIP names an unknown patch, 'run_ahed'. Did you mean run_ahead"),
        ({}, {"skip": ["nope"]}, "skip names an unknown patch, 'nope'"),
        ({"UNSTALL": "of"}, {}, "UNSTALL=of is not understood"),
        ({}, {"vote_lag": 2}, "vote_lag is 2"),
    ],
)
def test_bad_settings_are_named(monkeypatch, environment, arguments, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(unstall.UnstallError, match=message):
        unstall.apply(**arguments)


def test_unstall_loads_no_library_by_itself(plain_environment):
    code = "import sys, unstall.cli; unstall.apply(); print({'torch', 'nemo', 'nullgpu'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=plain_environment, text=True) == "set()\n"


def test_a_body_without_the_defect_makes_a_patch_not_needed(library):
    module = library()
    cured = Target("some_library:greet", shout, frozenset(), cured=frozenset([fingerprint(module.greet)]))
    patch = replace(LOUD, targets=(Target("some_library:gone", shout), cured))
    assert (applied(patch).status(patch).state, module.greet()) == ("not_needed", "hello")
    assert unreviewed_bodies([patch]) == []

    other = replace(LOUD, targets=(replace(cured, cured=frozenset(["another body"])),))
    assert applied(other).status(other).state == "skipped"


@pytest.mark.parametrize(("needed", "state"), [("some_library:gone", "applied"), ("some_library:greet", "skipped")])
def test_a_target_that_only_some_releases_have(library, needed, state):
    module = library()
    optional = Target("absent_module:function", shout, only_if=lambda: exists(needed))
    patch = replace(LOUD, targets=(Target("some_library:greet", shout), optional))
    assert applied(patch).status(patch).state == state
    assert module.greet() == ("HELLO" if state == "applied" else "hello")
