# The job that froze after 24 hours: the launcher's 175B config (TP=4, sync_cuda on) with overlap off.
defaults: [gpt3_175b, _self_]

name: bug_report
model:
  optim: {overlap_grad_sync: false, overlap_param_sync: false}
