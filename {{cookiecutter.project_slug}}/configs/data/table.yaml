_target_: readers.table.read
path: ??? # CSV, TSV or Parquet
target: ??? # the column to predict
ignore: [] # columns to leave out
keep: [] # columns to use, although they look like a row number or a copy of the target
categorical: [] # columns that are labels, although they look like numbers
missing: [] # further words or numbers that mean "no value"
real: [] # numbers such as -999 that are values, although they look like a code for a gap
also_classes: [] # words such as NA that name a class in the target column
val_path: null # your own splits
test_path: null
group: null # a column such as a patient's ID; each one's rows stay in one split. false: none
time: null # a column of dates or numbers; the latest rows validate and test. false: none
separator: null # the rest are worked out from the file, unless given
header: null # false names the columns by position, from 0
quotes: null # false takes " for an ordinary character
day_first: null # whether 01/02/2024 is in February
decimal: null
encoding: null
