use cordis::Result;

use super::{World, processes, same};
use crate::sandbox::{Access, Confinement};

impl World<'_> {
    /// One that opens `work`, which is a project.
    fn confinement(&self) -> Confinement {
        let mut confinement =
            Confinement { project: Some(self.at("work")), ..Confinement::default() };
        confinement.set(self.at("work"), Access::Write);
        confinement
    }

    /// Each of `allowed` must succeed in `work`, and each of `refused` fail.
    async fn tries(
        &self,
        confinement: Confinement,
        allowed: &[&str],
        refused: &[&str],
    ) -> Result<()> {
        for script in allowed.iter().chain(refused) {
            let command =
                self.script(script).cwd(self.at("work")).confined(Some(confinement.clone()));
            let finished = self.finish(command).await?;
            if (finished.code == 0) != allowed.contains(script) {
                return Err(format!("`{script}` gave {finished:?}").into());
            }
        }
        Ok(())
    }
}

pub(super) async fn only_what_is_granted_can_be_changed(it: &World<'_>) -> Result<()> {
    it.run("mkdir work; echo kept > outside; ln -s ../outside work/link; ln -s .. work/up").await?;
    let allowed =
        ["cat ../outside", "mkdir d && echo x > d/f && mv d e && rm -r e", "echo > /dev/null"];
    let refused = [
        "echo x > ../outside",
        "echo x > link",
        "echo x > up/new",
        "sh -c 'sh -c \"touch ../new\"'",
        "rm ../outside",
        "chmod 777 ../outside",
        "ln ../outside hard",
        "mv ../work ../moved",
        "mount -o remount,rw / || mount -t tmpfs none ..",
        "echo x > \"/proc/$$/root$PWD/../outside\"",
    ];
    it.tries(it.confinement(), &allowed, &refused).await?;
    it.tries(Confinement::default(), &["cat link"], &["touch new"]).await?;
    same(it.run("ls; cat outside").await?, "outside\nwork\nkept\n")
}

pub(super) async fn what_is_hidden_stays_hidden(it: &World<'_>) -> Result<()> {
    it.run("mkdir -p keys/open work/conf; echo s > keys/id; echo s > work/conf/token; ln -s ../keys/id work/id").await?;
    let mut confinement = it.confinement();
    for name in ["keys", "work/conf/token", "missing"] {
        confinement.set(it.at(name), Access::Hidden);
    }
    confinement.set(it.at("keys/open"), Access::Write);
    let refused = [
        "cat ../keys/id",
        "cat id",
        "touch ../keys/new",
        "grep s conf/token",
        "echo x > conf/token",
        "mv conf/token t",
        "mv conf moved",
        "umount conf/token",
    ];
    it.tries(confinement, &["touch ../keys/open/new conf/other"], &refused).await?;
    same(it.run("cat work/conf/token; ls keys/open").await?, "s\nnew\n")
}

pub(super) async fn nothing_that_git_or_the_harness_runs_can_be_planted(
    it: &World<'_>,
) -> Result<()> {
    it.run("mkdir -p work/a/b/.git/hooks work/.husky; : > work/a/.git").await?;
    let refused = [
        "mkdir -p .git/hooks",
        "rm -r .git",
        "mkdir -p .dsh && touch .dsh/config.yml",
        "touch a/b/.git/hooks/pre-commit",
        "echo 'gitdir: x' > a/.git",
        "touch .husky/pre-commit",
    ];
    it.tries(it.confinement(), &["touch a/b/.gitignore"], &refused).await?;
    same(it.run("ls -A work").await?, ".husky\na\n")?;
    it.run("mkdir -p work/.git/hooks").await?;
    it.tries(
        it.confinement(),
        &["ls .git/hooks"],
        &["touch .git/hooks/post-merge", "touch .git/config", "mv .git old"],
    )
    .await
}

pub(super) async fn a_confined_tree_ends_whole(it: &World<'_>) -> Result<()> {
    let mut confinement = Confinement::default();
    confinement.set(&it.folder, Access::Write);
    processes::tree_ends(it, Some(confinement.clone())).await?;
    processes::terminal_works(it, Some(confinement)).await
}
