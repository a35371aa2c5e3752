"""Tags and parses texts with spaCy, and writes a bracketed tree for each.

The output can train a pos or a span classifier, and its lines can be targets for --control tree.
The tags are spaCy's predictions, and rules derive the phrases from its dependency parse.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from ssd_jax.cli import common, file_flags
from ssd_jax.cli.output import WholeOutput, check_not_an_input
from ssd_jax.config import rules
from ssd_jax.config.sections import DEFAULT_PARSER
from ssd_jax.data.folders import find_files
from ssd_jax.data.labels import TREES
from ssd_jax.data.parser import MOST_WORDS, Parser
from ssd_jax.data.sources import read_documents
from ssd_jax.data.trees import format_tree
from ssd_jax.data.words import split_words
from ssd_jax.utils.errors import InputError, explained
from ssd_jax.utils.progress import progress_bar

log = logging.getLogger("ssd_jax")


def main(argv: Sequence[str]) -> None:
    parser = common.Parser("prepare labels", __doc__, opens_models=False)
    add = parser.add_argument
    add("--data", required=True, help="the texts to parse: a file, folder or glob")
    add("--column", default="text", help="the column of --data with the text (default: text)")
    add(
        "--parser",
        default=DEFAULT_PARSER,
        help=f"an English spaCy pipeline (default: {DEFAULT_PARSER})",
    )
    add("--max_words", type=int, default=200, help="skip texts with more words (default: 200)")
    add("--output", type=Path, required=True, help=f"the {TREES[0]} file to write")
    add("--overwrite", action="store_true", help="replace --output if it exists")
    file_flags.add_to(parser)
    args = parser.parse_args(argv)
    rules.check_value("--max_words", args.max_words, int, rules.between(1, MOST_WORDS))
    if args.output.suffix not in TREES:
        raise InputError(f"{args.output} would hold trees, so end its name in {TREES[0]}.")
    check_not_an_input(args.output, find_files(args.data))
    output = WholeOutput(args.output, args.overwrite)

    file_flags.check_apply(args, [], args.data)
    documents = read_documents(file_flags.corpus(args, args.data))
    texts = [words for words in map(split_words, documents) if len(words) <= args.max_words]
    if not texts:
        raise InputError(f"Every text has over {args.max_words} words. Raise --max_words.")
    parses = Parser(args.parser)(texts)
    with progress_bar() as bar:
        lines = [format_tree(parse) + "\n" for parse in bar.track(parses, len(texts))]
    with explained(f"Can't write {args.output}"):
        output.write("".join(lines))
    skipped = len(documents) - len(texts)
    log.info(f"Wrote {len(lines):,} trees, and skipped {skipped:,} texts as too long.")
