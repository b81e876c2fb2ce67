# The description of each top-level config option, under its heading in docs/reference/options.md.
# Write [type, description] where the shipped defaults do not show the type.
Paths and hardware:
  bundle_root: The bundle's directory. `medseg` sets it.
  dataset_dir:
    - path or list
    - The data. For training, a directory or a CSV or JSON list; for inference, a file, a directory or a list of both.
  output_dir:
    - path
    - Where results go. By default `eval/` in the bundle, and for training a new directory under `runs/`.
  weights: [path, "The file that training writes and inference reads. By default `models/model.pt` in the bundle."]
  device: [string, "Such as `cpu` or `cuda:1`. By default a GPU if there is one."]
  precision: "`auto`, `bf16`, `fp16` or `fp32`; see [Performance](../performance.md#the-fast-path)."
  cuda_graphs: Whether a training step on one GPU is replayed as a CUDA graph. Turn it off if your network's or loss's Python code differs between steps.
  cache_dir: [path, "The directory of the cache of preprocessed training cases. By default in the user's cache directory."]
  cache_size_gb: The size above which the least recently used cache entries are deleted.

Input:
  labels: The name of each label value, beginning with the background's 0.
  modality: "`CT` or `MR` for volumes, and `US` for any 2D image. Scans of another modality are skipped or rejected."
  layout: How files are named and which formats are read. One of `beside`, `btcv`, `brats`, `busi` and `slides`, or a mapping that `medseg new` writes.
  skip: Glob patterns of names within input directories that are not scans.
  series: [list, "The numbers, descriptions or UIDs of the DICOM series to segment. Null selects all suitable ones."]
  name_by: How DICOM cases are named. `series` shows no path or patient ID; `directory` and `patient-id` are for de-identified data.
  orientation:
    - string
    - For files whose header has no orientation, an axis code such as `RAS`. Null rejects them, and `any` assumes the format's default axes.
  sequence_order: [list, "The order of the channels in a 4D file, such as `[t1, t1ce, t2, flair]`."]
  windowed_to: [list, "For CT that was clipped to `intensity_range` and rescaled before it was stored, the range of its values, such as `[0, 255]`."]
  mpp:
    - number or mapping
    - For slides and tiles, the µm per pixel, overriding the files' own value. A mapping gives a value for each glob pattern of names.

Sampling and scaling:
  plane: The slice plane. One of `acquired`, `axial`, `coronal` and `sagittal`.
  spacing: The pixel size that slices (mm) or slides (µm) are resampled to. Null resizes each whole slice to `roi_size`.
  slice_spacing: [number, "The slice distance in mm that volumes are resampled to. With 2D windows, thicker slices are kept as they are. Null keeps all stored slices."]
  intensity_range: The values that are mapped to 0 and 1. They are HU for CT, and otherwise percentiles of each scan.
  context: Distances in mm. The slices at these distances on both sides are additional input channels.
  roi_size: The window in pixels. Two entries give 2D windows, and three give slabs (slices, rows, columns).

Inference:
  overlap: The minimum fraction by which neighbouring windows overlap.
  mirror_axes: "Test-time augmentation: the axes along which every second window is flipped. `[]`, `[0]` for the rows, or `[0, 1]`. Axes that training did not flip are ignored."
  skip_air: For CT, whether windows cover only the bounding box of the voxels above the low end of `intensity_range`.
  locate_spacing: [number, "The distance in mm between the slices of a coarse pass that locates the structures. Windows then cover only their bounding box. A short structure apart from the others may be missed, so it does not suit lesions. 0 or null covers the whole scan, as slabs always do."]
  regions: For a network with one sigmoid output for each nested region, the labels of each region, the outermost first.
  threshold: The probability above which a voxel belongs to a region.
  min_piece: A structure's connected components are removed if they are smaller than this fraction of its largest. 0 keeps all.
  min_area: For slides, the area in µm² below which an object is removed, unless the image's border cuts it.
  check_domain: Whether a scan that is unlike the training data is rejected; see [Quality control](../how-to/quality-control.md).

Output:
  output_format: "`nifti`, or for DICOM input also `dicom-seg` or `rtstruct`."
  structures: [list, "The names of the structures to keep. Null keeps all."]
  split_structures: Whether each structure's binary mask is written too.
  save_probabilities: Whether each structure's probabilities are written too.
  mask_values: The value to write for each label, where it is not the label's index.
  overwrite: Whether cases that an earlier run finished are segmented again.

Schedule and optimiser:
  epochs: The number of epochs.
  minutes: [number, "A time limit for the whole run. The learning rate then follows the clock instead of `epochs`."]
  steps_per_epoch: The number of batches in an epoch. Null makes an epoch one pass over all slices.
  batch_size: The number of windows in a batch, over all processes.
  learning_rate: The peak learning rate. After the warm-up it decays polynomially, with power 0.9.
  warmup: The fraction of the steps over which the learning rate rises.
  weight_decay: The optimiser's weight decay.
  max_grad_norm: The norm that gradients are clipped to. Null turns clipping off.
  weight_averaging:
    - number
    - The decay per step, such as 0.999, of a moving average of the weights, which is then validated and saved. Null turns it off.
  val_interval: The number of epochs between validations. The last epoch is always validated.
  start_from: "The initial weights: a weights file, `\"@weights\"` for the bundle's own, `imagenet`, or null for random weights."
  resume: Whether a stopped run continues after its last finished epoch.
  seed: The seed of the initial weights, the sampling and the augmentation.
  unlabelled_dir: [path, "A directory of scans without labels, for self-training."]
  pseudo_label_threshold: The minimum confidence of a pseudo-label in self-training.

Augmentation:
  foreground_share: The fraction of training windows that are centred near a structure. Each structure is chosen equally often.
  rotation_degrees: The largest in-plane rotation, in either direction.
  zoom_out: The range of the random scaling, as the factor by which a window's field of view grows.
  bend: The strength of the elastic deformation, as the largest displacement divided by the window's size.
  mirror: Whether windows are flipped at random.
  mirror_swaps: The pairs of labels, such as the two kidneys, that are swapped when a window is flipped.
  washout_share: For CT, the fraction of windows in which less contrast agent, or none, is simulated.
  hue_probability: For slides, the probability of a random hue rotation, which simulates other stains.

Labels and the split:
  label_ending: A scan `X` has its label in `X<label_ending>`.
  label_schemes: The data set's other numberings of the labels, each with the file names that identify it.
  label_scheme: The key of `label_schemes` to apply. `auto` infers it from each file's name and values.
  missing_structures: "What a structure is that a label with names does not mention: `unlabelled`, so that the case does not count for it, or `background`."
  labelled_slices: "`all`, or `nonempty` if only the slices that contain a structure are labelled."
  validation_patients: The patients to validate on.
  test_patients: The patients to exclude from training and validation.
  held_out_share: For data that has none of the listed patients, the fraction of patients for validation, and again for testing. A hash of the name decides.
  patient_pattern: [string, "A regular expression for the prefix of a case's name that identifies its patient, so that a patient's cases stay in one subset."]
  split_file: [path, "A JSON list that assigns each case to a subset, overriding the options above. A run's `run.json` is one."]
  groups: The kinds of case to use, such as benign and malignant. Scores are also given for each. Null uses all.
  fold: [integer, "The cross-validation fold to validate on, from 0."]
  folds: The number of cross-validation folds.
  train_on_validation: Whether to train on all but the test cases. There is then no validation.

Evaluation:
  subset: The cases to score. One of `test`, `validation`, `training` and `all`.
  protocol: How absent structures are scored. One of `standard`, `brats` and `transunet`.
  tolerance: The tolerance of surface Dice in mm, or in pixels for files without a spacing.
  mask_dir: [path, "Where the masks of the scored cases go. By default `masks/` in `output_dir`."]
