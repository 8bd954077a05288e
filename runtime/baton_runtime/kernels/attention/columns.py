"""The layout of the attention kernels' work: a table of queries, and a list of items for the programs.

A row is one head of one query. For each KV head, row r is head r % GROUP of the table's query r // GROUP.
"""

import triton.language as tl

# The table is int32 [QUERY_COLUMNS, capacity]. OUTPUT is a query's row in the result, and among MLA's
# absorbed queries. A query that one item finishes has no PARTS. Another has one for its keys up to the end of
# segment LEAD, and one for each later segment, in the rows from FIRST_PART on.
QUERY_COLUMNS = 6
TOKEN, OUTPUT, POSITION, PARTS, FIRST_PART, LEAD = map(tl.constexpr, range(QUERY_COLUMNS))

# Items are int32 [items, ITEM_COLUMNS]: some rows, the keys [BEGIN, END) in the pages from PAGE_START on, and
# the number of the segment that those end in.
ITEM_COLUMNS = tl.constexpr(6)
FIRST_ROW, END_ROW, PAGE_START, BEGIN, END, SEGMENT = map(tl.constexpr, range(ITEM_COLUMNS.value))

# A part is float32 [heads, width + LANES + PEAK_COLUMNS]: sums, weights, and the peak that both are under.
PEAK_COLUMNS = tl.constexpr(16)
