# Merged into inference.json: the same network, weights, spacing and windows, with MONAI's own components throughout.
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image, ensure_channel_first: true}
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - _target_: ScaleIntensityRanged
      _disabled_: $@modality != 'CT'
      keys: image
      b_min: 0
      b_max: 1
      clip: true
      a_min: "@intensity_range#0"
      a_max: "@intensity_range#1"
    - _target_: ScaleIntensityRangePercentilesd
      _disabled_: $@modality == 'CT'
      keys: image
      b_min: 0
      b_max: 1
      clip: true
      lower: "@intensity_range#0"
      upper: "@intensity_range#1"
    - {_target_: Spacingd, keys: image, pixdim: ["@spacing", "@spacing", "$@slice_spacing or -1"], mode: bilinear}
dataset: {_target_: Dataset, data: "$[dict(case) for case in @datalist]", transform: "@preprocessing"}
slice_inferer:
  {_target_: SliceInferer, spatial_dim: 2, roi_size: "@roi_size", overlap: "@overlap", mode: gaussian, sw_batch_size: 16}
# The neighbouring slices, for a network that takes them as channels.
shifts: "$[0, -1, 1, -2, 2][: next(@network.encoder.parameters()).shape[1]]"
inferer: "$lambda image, network: @slice_inferer(torch.cat([image.roll(-shift, -1) for shift in @shifts], 1), network)"
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Activationsd, keys: pred, softmax: true}
    - {_target_: Invertd, keys: pred, transform: "@preprocessing", orig_keys: image, nearest_interp: false}
    - {_target_: AsDiscreted, keys: pred, argmax: true}
    - _target_: SaveImaged
      keys: pred
      output_dir: "@output_dir"
      output_postfix: seg
      output_dtype: uint8
      separate_folder: false
      print_log: false
handlers:
  - {_target_: CheckpointLoader, load_path: "@weights", load_dict: {model: "@network"}}
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: {_target_: DataLoader, dataset: "@dataset", batch_size: 1}
  network: "@network"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
  amp: $torch.cuda.is_available()
