"""Write train.txt and test.txt: synthetic bibliographic references, labelled by field.

Names, titles and venues are sampled from the word lists below. The same words occur in several
fields, and some references have punctuation dropped or their case changed, like text extracted
from PDFs, so that a tagger must use context and cannot reach perfect accuracy.
"""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SEED = 1
REFERENCE_COUNTS = {"train.txt": 800, "test.txt": 150}


def split_words(text: str) -> list[str]:
    """Split on whitespace. An underscore encodes a space inside an entry."""
    return [word.replace("_", " ") for word in text.split()]


STEMS = split_words("""
    Al Bar Bel Bran Cal Dor Dun El Far Gal Hal Har Ish Jor Kal Kor Lin Lun Mar Mor Nak Nor Ol Pel
    Quin Ras Ros Sal Sor Tak Tor Ul Val Ver Wen Yam Zel Öst Bjør Ché
""")
INFIXES = ["", "", *split_words("a e i o an en in or am ul")]
SURNAME_SUFFIXES = split_words(
    "berg dahl ez ford ini kov ley mann oto ova sen ski ton wick escu ian"
)
GIVEN_NAME_SUFFIXES = split_words("a an el ia ik in o us")
PLACE_NAME_SUFFIXES = split_words("burg field ford haven mouth stad ton ville")
PARTICLES = split_words("van de von del")
ADJECTIVES = split_words("""
    adaptive ancient applied coastal comparative computational early economic empirical
    environmental experimental formal historical industrial local marine medieval modern molecular
    neural nonlinear northern numerical political quantitative regional rural seasonal social
    sparse spatial statistical structural theoretical thermal tropical urban volcanic
""")
TOPICS = split_words("""
    acoustics agriculture archaeology biology chemistry climate cognition computing design ecology
    economics education engineering genetics geology history hydrology imaging inference language
    learning linguistics logic materials medicine memory migration music networks nutrition optics
    physics planning policy robotics sediments soils speech systems trade transport vision water
""")
NOUNS = split_words("""
    advances analysis annals approach assessment effects estimation evidence foundations growth
    handbook letters limits measurement methods models notes origins patterns perspectives practice
    principles reports research review stability structure studies survey theory trends variation
""")
MONTHS = split_words("January February March April May June July August September October November")
NOTES = split_words(
    "in_press to_appear in_German in_Japanese 2nd_edition revised_edition abstract_only"
)

# Maps each citation style's name format to its layouts for articles, papers in collections, books
# and theses. A part in square brackets is optional.
STYLES: dict[str, tuple[str, str, str, str]] = {
    "{family}, {initials}": (
        "{author} ({date}). {title}. {journal}, {volume}[({issue})], {pages}.[ doi:{doi}]",
        "{author} ({date}). {title}. In [{editor} (Eds.), ]{book}[ (pp. {pages})]. {publisher}.",
        "{author} ({date}). {title}[ ({note})]. [{place}: ]{publisher}.",
        "{author} ({date}). {title}[ (Doctoral dissertation)]. {institution}[, {place}].",
    ),
    "{initials} {family}": (
        '{author}, "{title}," {journal}, vol. {volume}[, no. {issue}], pp. {pages}, {date}.',
        '{author}, "{title}," in {book}[, {editor}, Eds.][, {place}], {date}[, pp. {pages}].',
        "{author}, {title}. [{place}: ]{publisher}, {date}[, {note}].",
        '{author}, "{title}," Ph.D. thesis, {institution}[, {place}], {date}.',
    ),
    "{family} {letters}": (
        "{author}. {title}. {journal}. {date};{volume}[({issue})]:{pages}.[ {doi}]",
        "{author}. {title}. In: [{editor}, editors. ]{book}. {place}; {date}[. p. {pages}].",
        "{author}. {title}. [{note}. ][{place}: ]{publisher}; {date}.",
        "{author}. {title}. [{place}: ]{institution}; {date}.",
    ),
    "{given} {family}": (
        "{author}. {date}. {title}. {journal}[, {volume}][:{pages}].[ {note}.]",
        "{author}. {date}. {title}. [In ]{book}[, pages {pages}][, {place}].[ {publisher}.]",
        "{author}. {date}. {title}. {publisher}[, {place}].",
        "{author}. {date}. {title}. [Technical report, ]{institution}.",
    ),
    "{family}, {given}": (
        "{author}, [{title}, ]{journal} {volume}[, {issue}][, {pages}] ({date})",
        "{author}, {title}, [{editor}, ]{book}[, {publisher}][, {place}] {date}[, {pages}]",
        "{author}, {title}[, {publisher}][, {place}] {date}",
        "{author}, {title}, {institution} {date}[, {note}]",
    ),
}
TOKEN_PATTERN = re.compile(r"10\.\d{4}/\S+|\w+(?:-[^\W\d]+)*|\S")


class ReferenceGenerator:
    """Samples references. Uses only `random()`, whose output is stable across Python versions."""

    def __init__(self, seed: int) -> None:
        self.draw_uniform = random.Random(seed).random

    def draw_bernoulli(self, probability: float) -> bool:
        return self.draw_uniform() < probability

    def draw_integer(self, low: int, high: int) -> int:
        return low + int(self.draw_uniform() * (high - low + 1))

    def draw_choice(self, options: Sequence[T]) -> T:
        return options[self.draw_integer(0, len(options) - 1)]

    def generate_name(self, suffixes: Sequence[str]) -> str:
        return self.draw_choice(STEMS) + self.draw_choice(INFIXES) + self.draw_choice(suffixes)

    def expand_pattern(self, *patterns: str) -> str:
        """Choose one of `patterns`, and replace each placeholder <x> with `generators[x]()`."""
        generators: dict[str, Callable[[], str]] = {
            "a": lambda: self.draw_choice(ADJECTIVES),
            "t": lambda: self.draw_choice(TOPICS),
            "n": lambda: self.draw_choice(NOUNS),
            "s": lambda: self.generate_name(SURNAME_SUFFIXES),
            "p": lambda: self.generate_name(PLACE_NAME_SUFFIXES),
            "y": lambda: str(self.draw_integer(1948, 2024)),
            "k": lambda: f"{self.draw_integer(4, 20)}th",
        }
        return re.sub(r"<(\w)>", lambda match: generators[match[1]](), self.draw_choice(patterns))

    def generate_name_list(self, name_format: str) -> str:
        names = []
        for _ in range(self.draw_choice([1, 1, 1, 2, 2, 3, 4])):
            given = [
                self.generate_name(GIVEN_NAME_SUFFIXES) for _ in range(self.draw_choice([1, 1, 2]))
            ]
            particle = self.draw_choice(PARTICLES) + " " if self.draw_bernoulli(0.07) else ""
            name = name_format.format(
                family=particle + self.expand_pattern(*["<s>"] * 6, "<p>", "<s>-<s>"),
                given=" ".join(given),
                initials=" ".join(f"{part[0]}." for part in given),
                letters="".join(part[0] for part in given),
            )
            names.append(name)
        if len(names) == 1:
            return names[0] + (" et al." if self.draw_bernoulli(0.1) else "")
        return (
            ", ".join(names[:-1]) + self.draw_choice([", ", " and ", ", and ", " & "]) + names[-1]
        )

    def generate_subject(self) -> str:
        return self.expand_pattern(
            "<n> of <a> <t>",
            "<a> <n> in <t> and <t>",
            "<a> <t>",
            "<t>, <t> and <t>",
            "on the <n> of <t> in <p>",
            "the <s> <n> for <a> <t>",
            "<t> in <a> <p>, <y>-<y>",
            "<n> in <a> <t>",
            "towards <a> <n> of <t> with <a> <t>",
        )

    def generate_title(self) -> str:
        title = self.generate_subject()
        if self.draw_bernoulli(0.3):
            title += self.draw_choice([": ", ": ", ". ", "? "]) + capitalise(
                self.generate_subject()
            )
        return to_title_case(title) if self.draw_bernoulli(0.4) else capitalise(title)

    def generate_journal(self) -> str:
        name = to_title_case(
            self.expand_pattern(
                "journal of <a> <t>",
                "<a> <t>",
                "<t> and <t>",
                "<n> in <t>",
                "<p> <n> of <t>",
                "<a> <t> <n>",
                "proceedings of the <p> society",
            )
        )
        if self.draw_bernoulli(0.3):
            return " ".join(f"{word[:4]}." for word in name.split() if word[0].isupper())
        return name

    def generate_book(self) -> str:
        conference = self.expand_pattern(
            "proceedings of the <k> conference on <a> <t>",
            "proc. <y> workshop on <t> and <t>",
            "<k> <p> symposium on <t>",
        )
        return to_title_case(conference if self.draw_bernoulli(0.5) else self.generate_subject())

    def generate_pages(self) -> str:
        first = self.draw_integer(1, self.draw_choice([90, 400, 2100]))
        last = first + self.draw_integer(2, 30)
        return str(first) if self.draw_bernoulli(0.15) else f"{first}{self.draw_choice('-–')}{last}"

    def generate_field(self, name: str, name_format: str) -> str:
        generators: dict[str, Callable[[], str]] = {
            "author": lambda: (
                self.generate_name_list(name_format)
                if self.draw_bernoulli(0.95)
                else generators["institution"]()
            ),
            "editor": lambda: self.generate_name_list(name_format),
            "title": self.generate_title,
            "journal": self.generate_journal,
            "book": self.generate_book,
            "pages": self.generate_pages,
            "date": lambda: self.expand_pattern(
                *["<y>"] * 5, "<y>a", self.draw_choice(MONTHS) + " <y>"
            ),
            "volume": lambda: str(self.draw_integer(1, 130)),
            "issue": lambda: str(self.draw_integer(1, 12)),
            "note": lambda: self.draw_choice(NOTES),
            "doi": lambda: f"10.5555/{self.draw_integer(10**5, 10**7)}",
            "place": lambda: self.expand_pattern("<p>", "<p>", "New <p>", "<p> and <p>"),
            "publisher": lambda: self.expand_pattern(
                "<s>", "<s> & <s>", "<p> University Press", "<s> Books"
            ),
            "institution": lambda: to_title_case(
                self.expand_pattern(
                    "university of <p>", "<p> institute of <t>", "<s> centre for <a> <t>"
                )
            ),
        }
        return generators[name]()

    def generate_reference(self) -> list[tuple[str, str]]:
        """Return the `(token, label)` pairs of one reference."""
        name_format, layouts = self.draw_choice(list(STYLES.items()))
        layout = layouts[self.draw_choice([0, 0, 0, 0, 1, 1, 1, 2, 2, 3])]
        layout = re.sub(
            r"\[(.*?)\]", lambda part: part[1] if self.draw_bernoulli(0.6) else "", layout
        )
        if self.draw_bernoulli(0.25):
            layout = self.draw_choice(["[{}] ", "{}. "]).format(self.draw_integer(1, 60)) + layout
        punctuation_drop_rate = self.draw_choice([0.0] * 7 + [0.2, 0.2, 0.7])
        rows: list[tuple[str, str]] = []
        for index, part in enumerate(re.split(r"\{(\w+)\}", layout)):
            if index % 2:
                tokens = TOKEN_PATTERN.findall(self.generate_field(part, name_format))
                rows += [
                    (token, f"{'I' if token_index else 'B'}-{part}")
                    for token_index, token in enumerate(tokens)
                ]
                continue
            for token in TOKEN_PATTERN.findall(part):
                is_repeated_period = token == "." and rows[-1][0] == "."
                if not is_repeated_period and (
                    token.isalnum() or not self.draw_bernoulli(punctuation_drop_rate)
                ):
                    rows.append((token, "O"))
        convert_case = (
            self.draw_choice([str.lower, str.upper]) if self.draw_bernoulli(0.04) else str
        )
        return [(convert_case(token), label) for token, label in rows]


def capitalise(text: str) -> str:
    return text[0].upper() + text[1:]


def to_title_case(text: str) -> str:
    lowercase_words = {"and", "for", "in", "of", "on", "the", "with"}
    return capitalise(
        " ".join(word if word in lowercase_words else capitalise(word) for word in text.split())
    )


def main() -> None:
    generator = ReferenceGenerator(SEED)
    for name, count in REFERENCE_COUNTS.items():
        references = (generator.generate_reference() for _ in range(count))
        text = "".join(
            "".join(f"{token} {label}\n" for token, label in rows) + "\n" for rows in references
        )
        Path(__file__).with_name(name).write_bytes(text.encode())


if __name__ == "__main__":
    main()
