"""Tasks, which supply problems with worked answers and grade completions; and the scores and rewards made from them."""
