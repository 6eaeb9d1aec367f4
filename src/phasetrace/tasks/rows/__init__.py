"""Reading questions, choices and completions from the rows of data sets."""
