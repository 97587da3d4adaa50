"""One file a subject: its definition in float64, its tolerance, and its properties."""

from refimpl.testing.subjects import (
    clip_rows,
    clipped_gradient_sum,
    encoder,
    epsilon,
    noise,
    project_psd,
    removal,
    sanitizer,
)

SUBJECTS = {
    "clip_rows": clip_rows.SUBJECT,
    "project_psd": project_psd.SUBJECT,
    "epsilon": epsilon.SUBJECT,
    "noise": noise.SUBJECT,
    "clipped_gradient_sum": clipped_gradient_sum.SUBJECT,
    "sanitizer": sanitizer.SUBJECT,
    "removal": removal.SUBJECT,
    "encoder": encoder.SUBJECT,
}
