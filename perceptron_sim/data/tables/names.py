"""Names of columns and rows with a conventional meaning. A pattern matches a whole name."""

import re

LABEL = re.compile(r"y|labels?|targets?|class", re.IGNORECASE)
# One of several columns that encode a label together, as in y0 or class_cat.
LABEL_COMPONENT = re.compile(r"(y|label|target|class)(\d+|[\W_].+)", re.IGNORECASE)
ROW_INDEX = re.compile(r"id|index|Unnamed: \d+(\.\d+)?", re.IGNORECASE)
# Names that suggest an identifier, but need the column's values to confirm it.
IDENTIFIER = re.compile(
    r"(.*[\W_])?id|(?-i:.*[a-z]I[dD])|idx|rows?|row.?(id|names?|number)|level_\d+|no\.?|#",
    re.IGNORECASE,
)
SUMMARY_ROW = re.compile(r"((grand )?totals?|sum|mean|average|all):?", re.IGNORECASE)
