"""Man pages and shell completions, written from the parser and the models so they cannot drift."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from string import Template

import shtab
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from jetspec.cli.main import build_parser
from jetspec.config.model import Config

TEMPLATES = Path(__file__).parent / "templates"
_COMMON = ("help", "user", "config", "instance")


def render_command_page(version: str, date: str) -> str:
    lines = []
    for name, summary, parser in _list_commands(build_parser()):
        lines += [f".SS jetspec {_escape(name)}", _escape(_as_sentence(summary))]
        for action in parser._actions:
            if action.dest not in _COMMON and action.help != argparse.SUPPRESS:
                explanation = (action.help or "") % vars(action)
                lines += [".TP", _name_argument(action), _escape(_as_sentence(explanation))]
    return _fill("jetspec.1", version=version, date=date, commands="\n".join(lines))


def render_config_page(version: str, date: str) -> str:
    lines = []
    for name, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            lines += [f".SS [{name}]", _escape(field.description or "")]
            for key, inner in type(field.default).model_fields.items():
                lines += _describe_key(key, inner)
        else:
            lines += _describe_key(name, field)
    return _fill("jetspec.toml.5", version=version, date=date, keys="\n".join(lines))


def render_completion(shell: str) -> str:
    parser = build_parser()
    for _, _, command in _list_commands(parser):
        for action in command._actions:
            if action.type is Path or action.metavar == "FILE":
                vars(action)["complete"] = shtab.FILE
    return str(shtab.complete(parser, shell))


def _list_commands(
    parser: argparse.ArgumentParser,
) -> Iterator[tuple[str, str, argparse.ArgumentParser]]:
    # argparse has no public way to walk a parser.
    group = next(a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for choice in group._choices_actions:
        yield choice.dest, choice.help or "", group.choices[choice.dest]


def _name_argument(action: argparse.Action) -> str:
    value = "|".join(map(str, action.choices or ())) or str(action.metavar or action.dest.upper())
    flags = ", ".join(rf"\fB{_escape(flag)}\fR" for flag in action.option_strings)
    return flags if action.nargs == 0 else rf"{flags} \fI{_escape(value)}\fR".lstrip()


def _describe_key(name: str, field: FieldInfo) -> list[str]:
    default = field.default
    if isinstance(default, float) and default.is_integer():
        default = int(default)
    shown = "" if default in (None, (), {}) else f" = {_escape(json.dumps(default))}"
    return [".TP", rf"\fB{name}\fR{shown}", _escape(field.description or "")]


def _as_sentence(text: str) -> str:
    return text and text[0].upper() + text[1:].rstrip(".") + "."


def _escape(text: str) -> str:
    text = " ".join(text.split())
    for plain, troff in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ('"', r"\(dq")):
        text = text.replace(plain, troff)
    return rf"\&{text}" if text.startswith(".") else text


def _fill(template: str, **values: str) -> str:
    return Template((TEMPLATES / template).read_text()).substitute(values)
