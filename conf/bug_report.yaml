# The job that froze after 24 hours: the launcher's 175B config (TP=4, bf16, sync_cuda on) with all overlap off.
# The reporter scaled it down without saying how far, so set the size and the node count for your cluster.
defaults: [gpt3_175b, _self_]

name: bug_report
model:
  optim: {overlap_grad_sync: false, overlap_param_sync: false}
