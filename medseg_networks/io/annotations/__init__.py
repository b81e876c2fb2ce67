"""Label files of any format, as named structures on a scan's grid."""
