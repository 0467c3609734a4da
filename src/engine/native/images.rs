//! What the native engine does with images, in the words of the other engines.

use std::fs::{self, File};
use std::path::Path;

use super::plan::{self, Plan};
use super::store::dir_of_image;
use super::volumes::UPPER;
use super::{CONTAINERS, Native, entries_in};
use crate::engine::{Progress, Recipe, RecipeInputs, logins};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Pin, PullTarget};
use crate::state::files;
use crate::state::pins::ImageConfig;
use crate::wire::codec::Codec;
use crate::{blocking, warnings};

/// Each file there is named after what a recipe's image was made from, and holds its ID.
const BUILT: &str = "built";

impl Native {
    pub(in crate::engine) async fn pull(
        &self,
        target: &PullTarget,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        // Two pulls may need the same download.
        let _lock = self.state.wait_for_lock("pull").await?;
        let registry = target.registry();
        let login = logins::stored_for(&registry, progress).await;
        let pulled = self.store().pull(target, login, progress).await;
        let digest = pulled
            .context(Code::ImageMissing, || format!("cannot pull {target}"))
            .map_err(|error| {
                error.fix(format!(
                    "check the name; if it is private, run `docker login {registry}`; with no registry in reach, \
                    `agentnode sandbox import` reads an archive"
                ))
            })?;
        Pin::parse(&format!("{}@{digest}", target.repository))
    }

    /// Returns the image's ID.
    pub async fn import(&self, archive: &Path) -> Result<Pin> {
        let store = self.store();
        let archive = archive.to_owned();
        let importing = blocking::run(move || {
            let imported = File::open(&archive).and_then(|file| store.import(file));
            imported
                .context(Code::ImageMissing, || format!("cannot import `{}`", archive.display()))
                .map_err(|error| {
                    error.fix("give a whole tar archive: of a root's files, from `docker save`, or of an OCI layout")
                })
        });
        let image = importing.await?;
        let root = self.dir.join(dir_of_image(image.digest())).join("root");
        if let [only] = &entries_in(&root)[..]
            && root.join(only).is_dir()
            && !["bin", "usr"].contains(&only.as_str())
        {
            warnings::warn(format!(
                "all of its files are in /{only}, so it may be no image; a root has /bin at its top"
            ));
        }
        Ok(image)
    }

    pub(in crate::engine) async fn commit(
        &self,
        container: &str,
        config: &ImageConfig,
        env: &[(String, String)],
    ) -> Result<Pin> {
        let step = || "cannot make an image of the build";
        let dir = self.dir.join(CONTAINERS).join(container);
        let plan =
            fs::read(dir.join(plan::FILE)).and_then(|bytes| Plan::decode(&mut bytes.as_slice()));
        let store = self.store();
        let base = store.find(&Pin::parse(&plan.context(Code::BuildFailed, step)?.image)?)?;
        let base = base.ok_or_else(|| Error::new(Code::BuildFailed, "the build's base is gone"))?;
        let (config, env) = (config.clone(), env.to_vec());
        blocking::run(move || {
            store
                .commit(&base, &dir.join(UPPER), &config, &env)
                .context(Code::BuildFailed, step)
        })
        .await
    }

    pub(in crate::engine) async fn forget_committed(&self, image: &Pin) {
        self.remove_image(image, true).await;
    }

    pub(in crate::engine) async fn built_before(
        &self,
        recipe: Recipe,
        inputs: &RecipeInputs,
    ) -> Result<Option<Pin>> {
        let noted = recipe
            .tag_for(inputs)
            .map(|tag| fs::read_to_string(self.dir.join(BUILT).join(tag)));
        let Some(Ok(Ok(image))) = noted.map(|noted| noted.map(|id| Pin::parse(&id))) else {
            return Ok(None);
        };
        Ok(self.store().find(&image)?.map(|stored| stored.id))
    }

    pub(in crate::engine) async fn keep_built(
        &self,
        image: &Pin,
        recipe: Recipe,
        inputs: &RecipeInputs,
    ) -> Result<()> {
        let Some(tag) = recipe.tag_for(inputs) else {
            return Ok(());
        };
        files::write_atomically(
            &self.own_dir(BUILT)?.join(tag),
            image.to_string().as_bytes(),
        )
        .context(Code::StateFailed, || "cannot note the built image")
    }

    /// An image holds all of its files, so nothing lies between the two.
    pub(in crate::engine) async fn remove_layers_above(&self, _: &Pin, image: &Pin) {
        self.forget_committed(image).await;
    }

    /// The store knows images by their digests alone.
    pub(in crate::engine) async fn image_tagged(&self, _: &PullTarget) -> Result<Option<Pin>> {
        Ok(None)
    }
}
