# @package _global_
# The baseline against every single change from it, each at its own best rate. Run it with task=lm or task=hops.
defaults:
  - compare
  - _self_

variants:
  - model.frozen=true # the control
  - model=postnorm
  - model=sandwich
  - model=reordered
  - model=subln
  - model=deepnorm
  - model=keel
  - model=lnscaling
  - model=mixln
  # norm=batch is left out: it mixes tokens, so causal tasks refuse it
  - norm=none
  - norm=rms
  - norm=scale
  - norm=dyt
  - norm=derf
  - model.qk_norm=true
  - model.value_residual=true
  - model.output_gain=gpt2
  - model.activation=gelu
  - model.activation=swiglu
  - model.positions=learned
  - model.stochastic_depth=0.1
  - optimizer=muon
  - residual=none
  - residual=scaled
  - residual=rezero
  - residual=layerscale
  - residual=gated
  - residual=highway
  - residual=projected
  - residual=parallel
  - residual=embedding
  - residual=unet
  - residual=laurel
  - residual=orthogonal
  - residual=dense
  - residual=denseformer
  - residual=attention residual.groups=8
  - residual=attention
  - residual=hyper
  - residual=mhc
