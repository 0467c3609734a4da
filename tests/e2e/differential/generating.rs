//! Makes a case from a seed: a script that builds a repository in `r`, and one to run in it.

/// With these, the same commit gets the same id wherever it is made.
const PRELUDE: &str = r#"export GIT_{AUTHOR,COMMITTER}_DATE='1700000000 +0000' GIT_EDITOR=true LC_ALL=C
edit() { [ -f "$1" ] && [ ! -L "$1" ] && sed -i "$2s/[a-z0-9 ]*/$3/" "$1"; }
"#;
const AS_THE_AGENT: &str = "export GIT_{AUTHOR,COMMITTER}_NAME=agentnode GIT_{AUTHOR,COMMITTER}_EMAIL=agentnode@localhost\n";
/// Takes one side of each conflict.
const RESOLVE: &str = r#"resolve() {
  git diff -z --name-only --diff-filter=U | while IFS= read -rd '' f; do
    git checkout -q "--$1" -- "$f" && git add -f -- "$f" || git rm -qf -- "$f"
  done
}
under_way() { [ -e "$(git rev-parse --git-path "$1")" ]; }
finish() {
  for _ in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20; do
    resolve "$1"
    if under_way rebase-merge; then git rebase --continue || { git diff --quiet HEAD && git rebase --skip; }
    elif under_way MERGE_HEAD; then git commit -qm merged
    elif under_way CHERRY_PICK_HEAD; then git cherry-pick --continue || git cherry-pick --skip
    elif under_way REVERT_HEAD; then git revert --continue || git revert --skip
    else return 0; fi
  done
  git rebase --abort
}
"#;
const FILES: [&str; 6] = ["a", "b", "in/c", "in/deep/d", "'with space'", "é"];
/// Releases of git differ in their hints, and on when they count the files of a sparse index.
const LOOK: &str =
    "git status | sed '/^  (/d; s/ with .* of tracked files present//'; git diff --cached
git diff main...HEAD --; git log -4 --format='%H %s'";

pub struct Case {
    pub set_up: String,
    pub script: String,
}

/// SplitMix64, which gives the same case for a seed on every machine and with any crate.
struct Random {
    state: u64,
    /// Makes each name and each line a new one.
    count: u32,
}

impl Random {
    fn below(&mut self, end: u64) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % end
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }

    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn number(&mut self) -> u32 {
        self.count += 1;
        self.count
    }

    fn edit(&mut self) -> String {
        format!(
            "edit {} {} line{}",
            self.pick(&FILES),
            2 + 4 * self.below(3),
            self.number()
        )
    }

    fn commits(&mut self, most: u64, lines: &mut Vec<String>) {
        for _ in 0..self.below(most + 1) {
            let number = self.number();
            lines.push(match self.below(8) {
                0 => format!("echo {number} >> out/o; git commit -qam c{number}"),
                1 => format!("echo {number} > new{number}; git add .; git commit -qm c{number}"),
                2 => format!(
                    "git switch -qc old{number}; echo old{number} > old{number}; git add .; git commit -qm c{number}
                    git switch -q -; git merge -q --no-ff -m m{number} old{number}"
                ),
                _ => format!("{}; git commit -qam c{number}", self.edit()),
            });
            if self.one_in(5) {
                let kind = self.pick(&["-am release v1.", "v2.", "nightly-x"]);
                lines.push(format!("git tag {kind}{number}"));
            }
        }
    }

    /// More commits than the copy gets by default.
    fn long_stretch(&mut self, lines: &mut Vec<String>) {
        if self.one_in(8) {
            lines.push(format!(
                r#"{{ for n in $(seq 60); do printf 'commit %s\ncommitter u <u@localhost> 1700000000 +0000\ndata 5\nl%04d\n' "$(git symbolic-ref HEAD)" {}
                [ "$n" != 1 ] || echo "from $(git rev-parse HEAD)"; done; }} | git fast-import --quiet"#,
                self.number()
            ));
        }
    }

    fn history(&mut self, lines: &mut Vec<String>) {
        let format = if self.one_in(10) { "sha256" } else { "sha1" };
        lines.push(format!(
            "git init -q -b main --object-format={format} r; cd r; mkdir -p in/deep out"
        ));
        lines.push(format!(
            r#"for f in {} out/o mine1 mine2 mine3; do seq -f "$f %g" 12 | tr -dc 'a-z0-9 \n' > "$f"; done"#,
            FILES.join(" ")
        ));
        lines.push(r"printf '*.bak\n*.log\n' > .gitignore".into());
        if self.one_in(5) {
            lines.push(
                "git config filter.x.clean 'tr a-y b-z'; git config filter.x.smudge 'tr b-z a-y'
                echo 'locked filter=x' > .gitattributes; echo plain > locked; touch -d 2020-01-01 locked"
                    .into(),
            );
        }
        // In the first commit, since a change to a submodule doesn't come back as one.
        if self.one_in(8) {
            lines.push(format!(
                "git init -q --object-format={format} sub; echo 1 > sub/inner; git -C sub add .
                git -C sub commit -qm inner; git submodule -q add ./sub sub"
            ));
        }
        lines.push("git add .; git commit -qm first".into());
        self.commits(3, lines);
        self.long_stretch(lines);
        lines.push("git branch topic; git update-ref refs/remotes/origin/main HEAD".into());
        self.commits(3, lines);
        lines.push("edit a 2 main; git commit -qam main".into());
        self.long_stretch(lines);
        lines.push("git switch -q topic; git update-ref refs/remotes/origin/topic HEAD".into());
        self.commits(3, lines);
        lines.push("edit a 2 topic; git commit -qam topic".into());
        self.long_stretch(lines);
        if self.one_in(2) {
            lines.push("git remote add origin https://a.test/r; git branch -qu origin/topic topic; git branch -qu origin/main main".into());
        }
    }

    fn layout(&mut self, lines: &mut Vec<String>) {
        lines.push(
            self.pick(&[
                "",
                "",
                "",
                "git switch -q main",
                "git switch -q --detach",
                "git sparse-checkout set in",
                "git sparse-checkout set --sparse-index in",
                "git switch -q --detach; mv ../r ../first; git -C ../first worktree add -q ../r topic; cd ..; cd r",
            ])
            .into(),
        );
        lines.push(
            self.pick(&[
                "",
                "",
                "git update-index --index-version 4",
                "git config core.autocrlf input",
                "git config core.autocrlf true; rm a b; git checkout -q a b",
                "git config core.quotePath false; git config diff.noprefix true",
                "git config merge.conflictStyle diff3; git config core.abbrev 10",
                "git config status.showUntrackedFiles all; git pack-refs --all; git repack -qad",
            ])
            .into(),
        );
    }

    fn unfinished_work(&mut self, lines: &mut Vec<String>) {
        let operation = self.pick(&[
            "",
            "",
            "",
            "",
            "merge main",
            "rebase main",
            "cherry-pick main",
        ]);
        if !operation.is_empty() {
            lines.push(format!("git {operation} || git diff --quiet --diff-filter=U && git cherry-pick --quit || true"));
        }
        let unstaged = [
            "edit mine1 3 UNCOMMITTED",
            "echo UNCOMMITTED > mine4",
            "rm mine2",
            "touch old.bak",
        ];
        let staged = [
            "edit mine3 3 UNCOMMITTED; git add mine3",
            "edit mine3 7 UNCOMMITTED; git add mine3; edit mine3 11 UNCOMMITTED",
            "echo UNCOMMITTED > mine5; git add mine5",
            "echo UNCOMMITTED > mine6; git add -N mine6",
        ];
        // What is staged during an operation counts as a part of it.
        let choices = unstaged
            .iter()
            .chain(staged.iter().filter(|_| operation.is_empty()));
        let is_tidy = self.one_in(3) || operation.starts_with("rebase");
        for line in choices {
            if !is_tidy && self.one_in(3) {
                lines.push(line.to_string());
            }
        }
    }

    fn step(&mut self) -> String {
        let number = self.number();
        let file = self.pick(&FILES);
        let side = self.pick(&["ours", "theirs"]);
        match self.below(26) {
            0..=2 => self.edit(),
            3 => format!("echo {number} > in/made{number}"),
            4 => format!("rm {file}"),
            5 => format!("git mv {file} moved{number}"),
            6 => format!("chmod +x {file}; ln -s a link{number}"),
            7 => format!("{}; git add {file}", self.edit()),
            8..=10 => format!("{}; git commit -qam work{number}", self.edit()),
            11 | 12 => format!("git add -A; git commit -qm all{number}"),
            13 => format!("{}; git commit -qa --amend -m amended{number}", self.edit()),
            14 => format!("git reset -q --soft HEAD~2 && git commit -qm squashed{number}"),
            15 => self.pick(&["git reset -q --hard HEAD~", "git reset -q HEAD~", "git checkout -q HEAD~ -- a"]).into(),
            16 | 17 => format!(
                "here=$(git symbolic-ref -q --short HEAD || git rev-parse HEAD); git switch -qc side{number}
                echo {number} > in/side{number}; git add in/side{number}; git commit -qm side{number} in/side{number}
                git checkout -q $here; {}",
                self.pick(&["", &format!("git merge --no-ff -m joined side{number}")])
            ),
            18 => format!("git merge -m caught-up main; finish {side}"),
            19 => format!("git rebase main; finish {side}"),
            20 if self.one_in(2) => format!("git cherry-pick main; finish {side}"),
            20 => format!("git revert -n HEAD && git commit -qm reverted{number}; finish {side}"),
            21 => format!("mkdir venv{number}; echo venv > venv{number}/lib; echo '*' > venv{number}/.gitignore; echo run > run{number}.log"),
            22 => format!("mkdir cache{number}; echo cache > cache{number}/x; echo cache{number}/ >> {}", self.pick(&[".gitignore", "$(git rev-parse --git-path info/exclude)"])),
            23 => format!("echo x > kept{number}.log; git add -f kept{number}.log"),
            24 => format!("echo x > own{number}.log; echo '!own{number}.log' >> .gitignore"),
            _ => self.pick(&["git gc -q", "git stash -q && git stash pop -q", "git switch -q main"]).into(),
        }
    }

    fn script(&mut self) -> String {
        let mut lines = vec![format!("{PRELUDE}{AS_THE_AGENT}{RESOLVE}")];
        lines.push(format!(
            "{LOOK}; git describe --always --dirty; git describe --always --tags --long"
        ));
        let side = self.pick(&["ours", "theirs"]);
        let opening = match self.below(6) {
            0 => "git merge --abort; git rebase --abort; git cherry-pick --abort".into(),
            _ => format!("finish {side}"),
        };
        let mut steps = vec![opening];
        for _ in 0..self.below(9) {
            steps.push(self.step());
        }
        if self.one_in(10) {
            // A merge that is resolved, and left to be committed.
            steps.truncate(self.below(2) as usize * steps.len());
            steps.push(format!("git merge --no-commit --no-ff main; under_way MERGE_HEAD && resolve {side} || finish {side}"));
        }
        for step in steps {
            lines.push(format!("{{ {step}\n}} >/dev/null 2>&1; echo \"status $?\""));
        }
        lines.push(format!("{LOOK}; git diff"));
        lines.join("\n")
    }
}

impl Case {
    pub fn new(seed: u64) -> Self {
        let mut random = Random {
            state: seed,
            count: 0,
        };
        let mut lines = vec![PRELUDE.to_owned()];
        random.history(&mut lines);
        random.layout(&mut lines);
        random.unfinished_work(&mut lines);
        Self {
            set_up: lines.join("\n"),
            script: random.script(),
        }
    }
}
