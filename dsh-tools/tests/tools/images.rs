#![cfg(feature = "images")]

use dsh_core::session::{Block, Image};
use dsh_core::testing::{ScriptedModel, assert_logged, call, fail, say};
use image::{ImageFormat, RgbImage};

use crate::support::*;

fn encoded(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    RgbImage::new(width, height).write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[tokio::test]
async fn an_image_is_shown_as_it_is_or_scaled_down() -> Result<()> {
    let small = encoded(8, 4, ImageFormat::Png);
    let files = MemoryFs::new()
        .file("small.jpg", small.clone())
        .file("wide", encoded(4000, 20, ImageFormat::Jpeg))
        .file("still.gif", encoded(8, 4, ImageFormat::Gif))
        .file("broken.png", &small[..40])
        .file("notes", "GIF89a is a format");
    let user = User::with_files(&files).await?;
    for tool in ["read", "read_image"] {
        let shown = user.call(tool, json!({ "file_path": "small.jpg" })).await.result.content;
        assert_eq!(
            shown,
            ["small.jpg: 8×4 pixels".into(), Image::from_bytes("image/png", &small).into()]
        );
    }
    for (name, size, sent_as) in [
        ("wide", "4000×20 pixels, shown at 2000×10", "image/jpeg"),
        ("still.gif", "8×4", "image/png"),
    ] {
        let shown = user.call("read_image", json!({ "file_path": name })).await.result;
        assert_has(&shown.text(), size);
        assert!(
            matches!(&shown.content[1], Block::Image(Image::Inline { media_type, .. }) if media_type == sent_as)
        );
    }
    user.fails("read_image", json!({ "file_path": "broken.png" }), "can't be shown").await;
    assert_eq!(user.read("notes").await, "1\tGIF89a is a format\n");
    Ok(())
}

#[tokio::test]
async fn a_model_that_takes_no_images_is_told_so_and_goes_on() -> Result<()> {
    let refusal =
        || fail(ErrorCode::InvalidRequest, "unknown variant `image_url`, expected `text`");
    let model = ScriptedModel::new([
        call("read", json!({ "file_path": "a" })),
        fail(ErrorCode::InvalidRequest, "`read_image` is not provisioned"),
        refusal(),
        say("I can't see it."),
        refusal(),
    ]);
    let files = MemoryFs::new().file("a", encoded(1, 1, ImageFormat::Png));
    let user = User::of(
        Harness::builder().plugin(model.clone()).plugin(files).plugin(dsh_tools::file_tools),
    )
    .await?;
    assert!(user.agent.run("Open it.").await.is_err(), "this failure is not about images");
    assert_eq!(user.agent.run("Look.").await?.text(), "I can't see it.");
    assert_has(
        &model.requests()[3].history().iter().find_map(|it| it.tool_result()).unwrap().text(),
        "provider refused it",
    );
    assert!(
        user.agent.run("Again.").await.is_err(),
        "with no image left to take out, the failure stands"
    );
    assert_logged(&user.harness, &model).await;
    Ok(())
}
