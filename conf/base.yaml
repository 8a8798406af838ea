# The keys that train and probe share, with their defaults. The groups' files add to them.
seed: 0
name: null # runs go under outputs/<name>/
init_from: null # a run or checkpoint whose weights, model and tokenizer a new run starts from
trust: false # let a stored run import classes from outside skipnorm
compile: false # torch.compile each block
checkpoint_seconds: 120 # between checkpoints; there is also one at each validation

model:
  depth: 6 # blocks, each of attention and feed-forward
  width: 32
  heads: 1
  ffn_ratio: 2 # the feed-forward layer's width, in widths
  activation: relu # relu, gelu, gelu_tanh, swiglu, tanh or sigmoid
  dropout: 0.1 # on each branch's output, never on the skip
  stochastic_depth: 0.0 # the last block's chance of being skipped
  qk_norm: false
  positions: learned # learned, rotary or none
  rotary_base: 1000.0 # the ratio of rotary positions' fastest turn to their slowest
  value_residual: false # mix the first block's values into every later block's
  frozen: false # the control: the blocks keep their initial weights
  recompute: false # activation checkpointing: a slower step in far less memory
  fused: true # on a CPU, run the commonest layers as one kernel; it changes only the rounding
  output_gain: 1.0 # multiplies each branch's last matrix at the start; gpt2 means 1/sqrt(2 depth)
  init_gain: 1.0 # multiplies the branches' initial weights
  embedding_scale: 16.0 # embeddings are drawn small; this brings them to the size of the branches' updates
  ngrams: 2 # the longest n-grams that get an embedding; 1 is words alone
  ngram_buckets: 262144 # rows in their hash table
  linear_share: 0.0 # in evaluation, the share of the logits that a linear model on n-grams gives
  attention:
    _target_: skipnorm.model.branches.Attention
  feed_forward:
    _target_: skipnorm.model.branches.FeedForward

data:
  text_column: text
  label_column: label
  encoding: utf-8 # of text files, such as cp1252 or utf-16
  header: true # false: a table has no column names, and its columns are numbers from 0
  subset: null # which of a Hub data set's configs to read
  unlabelled: null # a label that marks rows to leave out, such as -1
  tokenizer: word # word, bpe or bytes, learned from train; or a tokenizer.json; or a name on the Hub
  vocabulary: 10000 # the most tokens that a learned tokenizer keeps
  max_length: 400 # a longer text keeps its start and its end
  batch_size: 32 # on all devices together
  held_out: 0.1 # the share of train that is cut off for a missing split
  train_size: null # stratified subsets; null is the whole split
  val_size: null
  test_size: null
  cache_dir: ${oc.env:SKIPNORM_CACHE,'~/.cache/skipnorm'}

optim: # these hold under every optimizer and scheduler
  lr: 1.0e-3
  embedding_lr: 1.0e-2
  residual_lr_scale: 1.0 # a residual scheme's own weights learn at this multiple of lr
  warmup_steps: 70
  weight_decay: 0.01
  beta2: 0.999 # for AdamW, also inside muon: how slowly it forgets the size of past gradients
  clip: 1.0 # the largest total gradient norm; 0 turns clipping off

trainer: # other arguments of Lightning's Trainer can be added with +
  max_epochs: null # with neither limit: whole epochs, as few as give 300 steps
  max_steps: null
  precision: auto # bf16-mixed where the hardware has it and it pays, or else 32
  accumulate_grad_batches: 1
  val_check_interval: 0.25 # a share of an epoch, or a whole number of steps
  patience: null # stop after this many validations with no new best
  log_every_n_steps: 10
  num_nodes: 1
  enable_progress_bar: true
  max_time: null # DD:HH:MM:SS. The run then stops, and can be resumed
  gradient_clip_val: null # Lightning's name for optim.clip, which it replaces
  limit_train_batches: null # a whole number of batches, or a share
  limit_val_batches: null
  limit_test_batches: null # 0 skips the test
  overfit_batches: null # train on this many batches, again and again
  fast_dev_run: null # true or a number: so many batches of each stage, with no logger

diagnostics:
  gradient_norms: true
  profiles: true
  profile_every: 100 # steps; before that, at steps 0, 1, 2, 4, 8, ...
  expect: generalise # what the diagnosis asks of the model: generalise, memorise or nothing

callbacks: {} # your own Lightning callbacks: +callbacks.NAME._target_=module.Class

hydra:
  output_subdir: null # config.yaml holds the resolved config
  sweep:
    dir: ${sweep_folder:${name}}
    subdir: ${job_folder:}
  help:
    template: |
      ${hydra.help.header}

      Pick from a group with group=choice, and set a key with key=value:
        model=postnorm norm=rms model.depth=12
      Sweep with -m:
        -m residual=add,none seed=0,1,2

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys ==
      $CONFIG
      --hydra-help lists Hydra's own flags.
