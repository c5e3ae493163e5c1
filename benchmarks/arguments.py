"""The command line of a benchmark that has sections."""


def parse(parser, known):
    """Adds `sections`, the names that were given, and refuses one that is not `known`."""
    parser.add_argument("sections", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; all by default")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in known]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(known)}")
    return options


def chosen(options, names):
    """Those of `names` that were given, or all of them if none was."""
    return [name for name in names if name in options.sections] or list(names)
