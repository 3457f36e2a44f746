//! Showing the model an image, at a size that every provider takes.

use std::io::Cursor;
use std::path::Path;

use dsh_core::prelude::*;
use dsh_core::sandbox::Workspace;
use dsh_core::session::Image;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use super::read::{missing, stat_file};
use crate::compute;

const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_SIDE: u32 = 2000;
/// In Base64 that is under 5 MB.
const MAX_SENT_BYTES: usize = 3_700_000;
const MAX_DECODED_BYTES: u64 = 400 << 20;

/// Shows you a PNG, JPEG, WebP or GIF image.
#[tool(read_only)]
pub(super) async fn read_image(
    /// Absolute, or from the workspace.
    file_path: String,
    agent: LocalAgent,
) -> Result<ToolOutput> {
    let workspace = Workspace::of(&agent).await?;
    show(&workspace, &workspace.to_read(file_path).await?).await
}

pub(super) fn is_image(start: &[u8]) -> bool {
    image::guess_format(start).is_ok_and(|format| format.reading_enabled())
        && str::from_utf8(start).is_err()
}

pub(super) async fn show(workspace: &Workspace, path: &Path) -> Result<ToolOutput> {
    let name = workspace.display(path);
    if stat_file(workspace, path).await?.ok_or_else(|| missing(workspace, path))?.len
        > MAX_FILE_BYTES
    {
        return Err(format!("{name} has more than 32 MiB, which is too much for an image.").into());
    }
    let bytes = workspace.fs().read(path, 0..MAX_FILE_BYTES).await?;
    let fitted = compute(workspace.agent(), move || fit(bytes)).await;
    let (size, image) = fitted
        .map_err(|why| format!("{name} can't be shown as a PNG, JPEG, WebP or GIF image: {why}"))?;
    Ok(ToolOutput::new(format!("{name}: {size}")).and(image))
}

/// It is decoded even if it is small, since a provider refuses a whole request for one broken image.
fn fit(bytes: Vec<u8>) -> Result<(String, Image)> {
    let format = image::guess_format(&bytes)?;
    let mut decoder = ImageReader::with_format(Cursor::new(&bytes), format).into_decoder()?;
    let ((width, height), orientation) = (decoder.dimensions(), decoder.orientation()?);
    let size = format!("{width}×{height} pixels");
    if decoder.total_bytes() > MAX_DECODED_BYTES {
        return Err(format!("it has {size}, which is too many").into());
    }
    let mut image = DynamicImage::from_decoder(decoder)?;
    // Not every provider takes a GIF, or one that moves.
    if width.max(height) <= MAX_SIDE && bytes.len() <= MAX_SENT_BYTES && format != ImageFormat::Gif
    {
        return Ok((size, Image::from_bytes(format.to_mime_type(), &bytes)));
    }
    if width.max(height) > MAX_SIDE {
        image = image.thumbnail(MAX_SIDE, MAX_SIDE);
    }
    image.apply_orientation(orientation);
    let (mut sent, mut encoded) = (ImageFormat::Png, Vec::new());
    if format != ImageFormat::Jpeg {
        image.write_to(Cursor::new(&mut encoded), sent)?;
    }
    if encoded.is_empty() || encoded.len() > MAX_SENT_BYTES {
        (sent, encoded) = (ImageFormat::Jpeg, Vec::new());
        image.to_rgb8().write_to(&mut Cursor::new(&mut encoded), sent)?;
    }
    let size = format!("{size}, shown at {}×{}", image.width(), image.height());
    Ok((size, Image::from_bytes(sent.to_mime_type(), &encoded)))
}
