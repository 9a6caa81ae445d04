"""The largest inputs that are accepted. docs/generate.md states them."""

# Of a prompt or a record: about four million tokens.
MAX_TEXT_CHARACTERS = 2**24
# Of a JSON schema or a regular expression, and of all the tools in one grammar.
MAX_GRAMMAR_CHARACTERS = 2**17
# Levels of nesting, added up over a schema and each that it refers to. llguidance overflows
# a stack of 8 MB at between 1,024 and 2,048.
MAX_SCHEMA_DEPTH = 512
MAX_DRAFT_TOKENS = 1024
MAX_TREE_SIZE = 255
# Within these, a logit below 10,000 stays finite in fp32 after both have scaled it.
TEMPERATURES = (1e-30, 1e30)
REPETITION_PENALTIES = (1e-3, 1e3)
