# UNSTALL=off and UNSTALL_SKIP beat these.
skip: []             # patches to leave out
vote_lag: 1          # 0 acts on a time limit or SIGTERM in the same step, and waits for the device to do so
sample_corpus: null  # a data prefix at which to write the sample corpus, if it is not there
timeout_minutes: null  # how long a collective may take, in every process group; null keeps Lightning's 30
