# Merged into train.json: the same network, window, batch and kinds of augmentation, with MONAI's own components throughout.
keys: [image, label]
loss: {_target_: DiceCELoss, to_onehot_y: true, softmax: true, squared_pred: true, batch: true}
optimizer: {_target_: torch.optim.AdamW, params: "$@network.parameters()", lr: 0.003}
train#preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: "@keys", ensure_channel_first: true}
    - {_target_: ScaleIntensityRangePercentilesd, keys: image, lower: 0.5, upper: 99, b_min: 0, b_max: 1, clip: true}
    - {_target_: Spacingd, keys: "@keys", pixdim: ["@spacing", "@spacing", -1], mode: [bilinear, nearest]}
    - {_target_: SpatialPadd, keys: "@keys", spatial_size: [224, 224, 1]}
    - {_target_: FgBgToIndicesd, keys: label}
    - _target_: RandCropByPosNegLabeld
      keys: "@keys"
      label_key: label
      spatial_size: [224, 224, 1]
      num_samples: 2
      fg_indices_key: label_fg_indices
      bg_indices_key: label_bg_indices
    - {_target_: SelectItemsd, keys: "@keys"}
    - {_target_: SqueezeDimd, keys: "@keys", dim: -1}
    - {_target_: RandFlipd, keys: "@keys", prob: 0.5, spatial_axis: 0}
    - _target_: RandAffined
      keys: "@keys"
      prob: 1
      spatial_size: "@roi_size"
      rotate_range: 3.14
      scale_range: 0.3
      mode: [bilinear, nearest]
      padding_mode: zeros
      cache_grid: true
    - {_target_: RandBiasFieldd, keys: image, prob: 0.5}
    - {_target_: RandAdjustContrastd, keys: image, prob: 0.5, gamma: [0.67, 1.5]}
    - {_target_: RandGaussianNoised, keys: image, prob: 0.2, std: 0.05}
train#dataset:
  _target_: CacheDataset
  data: $[dict(case) for case in @split.cases("training")] * 8
  hash_as_key: true  # The repeats make a pass long enough for the workers to get ahead, and take no memory.
  transform: "@train#preprocessing"
  copy_cache: false
  progress: false
train#dataloader:
  _target_: DataLoader
  dataset: "@train#dataset"
  batch_size: $@batch_size // 2
  shuffle: true
  drop_last: true
  num_workers: $max(0, min(12, os.cpu_count() - 2))
  persistent_workers: $os.cpu_count() > 2
  pin_memory: $torch.cuda.is_available()
train#trainer:
  _target_: SupervisedTrainer
  device: "@device"
  max_epochs: "@epochs"
  epoch_length: "@steps_per_epoch"
  train_data_loader: "@train#dataloader"
  network: "@network"
  loss_function: "@loss"
  optimizer: "@optimizer"
  optim_set_to_none: true
  decollate: false
