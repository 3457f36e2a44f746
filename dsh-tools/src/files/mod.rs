//! Reading and changing files.
//!
//! A file that exists is changed only if the agent has read it, and it is still as it was then. Listeners of
//! [`WriteIntent`] and [`EditIntent`] can add to that rule, or lift it:
//!
//! ```
//! use dsh_core::prelude::*;
//! use dsh_tools::files::EditIntent;
//!
//! async fn keep_lock_files(ctx: Context) -> Result<()> {
//!     ctx.on(|edit: EditIntent, next: Next<EditIntent>| async move {
//!         if edit.path.ends_with("Cargo.lock") {
//!             return Err("Let cargo change that file.".into());
//!         }
//!         next.run(edit).await
//!     });
//!     Ok(())
//! }
//! ```

mod change;
mod editor;
#[cfg(feature = "images")]
mod image;
mod observed;
mod read;
mod replace;
mod text;

use dsh_core::prelude::*;
use dsh_core::tool::Tools;
pub use observed::{EditIntent, Intent, Knowledge, Observed, WriteIntent};

pub(crate) use text::decode;

use crate::approval::Uses;
use crate::register;

/// The most that is held in memory of a text file, and so the largest that can be changed.
const MAX_BYTES: u64 = 16 << 20;

/// Plugin: the tools `read`, `write`, `edit` and, with the `images` feature, `read_image`.
pub async fn file_tools(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    #[cfg(feature = "images")]
    register(&ctx, &tools, [image::read_image()])?;
    let read = read::read().max_output(usize::MAX);
    register(
        &ctx,
        &tools,
        [read, Uses::Files.guard(change::write()), Uses::Files.guard(change::edit())],
    )
}

/// Plugin: the tool `str_replace_editor`, which views, creates and edits in one.
pub async fn editor_tool(ctx: Context, tools: Inject<Tools>) -> Result<()> {
    register(
        &ctx,
        &tools,
        [editor::str_replace_editor()
            .max_output(16_000)
            .contained_if(|call| call.arguments()["command"] == "view")],
    )
}
